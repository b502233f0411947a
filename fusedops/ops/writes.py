"""What the ops share whose kernels write their arguments through raw pointers."""

from collections.abc import Callable
from typing import Any

import torch

from fusedops.internals import dispatch
from fusedops.ops.call import Call
from fusedops.ops.library import library


def register_writes(kind: type[Call], written: tuple[str, ...], through_copies: Callable[..., Any]) -> None:
    """Inductor can drop the offset of a slice that an op writes, or of a slice's clone.

    In that case `through_copies(mode, call)` stands in for the op, under the mode that functionalises the graph.
    """
    places = [list(kind.defaults).index(name) for name in written]

    def count_the_write(keys: dispatch.KeySet, *args: Any) -> Any:
        """Autograd has to be told that saved copies are stale."""
        torch.autograd.graph.increment_version([args[place] for place in places])
        with dispatch.below_version_count():
            return kind.overload.redispatch(keys & dispatch.AFTER_VERSION_COUNT, *args)

    def functionalise(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if all(_is_safe_to_write(args[place]) for place in places):
            return mode.__torch_dispatch__(op, types, args, kwargs)
        return through_copies(mode, kind.bind(*args).replace(**kwargs))

    torch.library.register_torch_dispatch(kind.overload, dispatch.FunctionalTensorMode, functionalise, lib=library)
    library.impl(kind.op_name, count_the_write, "ADInplaceOrView", with_keyset=True)


def _is_safe_to_write(x: Any) -> bool:
    base, offset = dispatch.base_in_graph(x), x.storage_offset()
    dynamic = any(isinstance(size, torch.SymInt) for size in (*x.shape, *x.stride()))
    keeps_offset = base is x or (isinstance(offset, int) and not (dynamic and offset))
    return keeps_offset and dispatch.has_own_storage(base)

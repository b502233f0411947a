"""`rotary_`, whose kernel writes q and k through raw pointers."""

from typing import Any

import torch

from fusedops.internals import dispatch
from fusedops.ops.call import Operand
from fusedops.ops.library import library
from fusedops.ops.registration import needs_gradient
from fusedops.ops.rotary.calls import PublicRotaryCall, Rotation


class InPlaceRotaryCall(Rotation, op="rotary_"):
    k: Operand

    def fake(self) -> None:
        return None


def _refuse_gradients(keys: dispatch.KeySet, *args: Any) -> None:
    if needs_gradient(*args):
        raise RuntimeError("rotary_: an input requires a gradient, which a write in place would lose: use no_grad()")
    with dispatch.below_autograd():
        InPlaceRotaryCall.overload.redispatch(keys & dispatch.AFTER_AUTOGRAD, *args)


def _count_the_write(keys: dispatch.KeySet, q: torch.Tensor, k: torch.Tensor, *rest: Any) -> None:
    """Autograd has to be told that saved copies of q and k are stale."""
    torch.autograd.graph.increment_version((q, k))
    with dispatch.below_version_count():
        InPlaceRotaryCall.overload.redispatch(keys & dispatch.AFTER_VERSION_COUNT, q, k, *rest)


def _functionalise(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> None:
    """Inductor can drop the offset of a dynamic slice that an op writes, or of a clone. Copying back avoids that."""
    call = InPlaceRotaryCall.bind(*args).replace(**kwargs)
    sizes = (size for x in (call.q, call.k) for size in (*x.shape, *x.stride(), x.storage_offset()))
    is_static = not any(isinstance(size, torch.SymInt) for size in sizes)
    if is_static and all(dispatch.has_own_storage(dispatch.base_in_graph(x)) for x in (call.q, call.k)):
        mode.__torch_dispatch__(op, types, args, kwargs)
        return
    with mode:
        for target, result in zip((call.q, call.k), call.to(PublicRotaryCall).run(), strict=True):
            target.copy_(result)


torch.library.register_torch_dispatch("fusedops::rotary_", dispatch.FunctionalTensorMode, _functionalise, lib=library)
library.impl("rotary_", _refuse_gradients, "Autograd", with_keyset=True)
library.impl("rotary_", _count_the_write, "ADInplaceOrView", with_keyset=True)

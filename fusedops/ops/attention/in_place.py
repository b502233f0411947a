"""`_attention_append`, whose kernel writes the caches through raw pointers."""

from typing import Any

import torch

from fusedops.internals import dispatch
from fusedops.ops.attention.calls import AppendCall
from fusedops.ops.library import library


def _count_the_write(keys: dispatch.KeySet, *args: Any) -> Any:
    """Autograd has to be told that saved copies of the caches are stale."""
    call = AppendCall.bind(*args)
    torch.autograd.graph.increment_version((call.k_cache, call.v_cache))
    with dispatch.below_version_count():
        return AppendCall.overload.redispatch(keys & dispatch.AFTER_VERSION_COUNT, *args)


def _functionalise(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Inductor can drop the offset of a slice that an op writes, or of a slice's clone. Copying back avoids that."""
    q, k, v, k_cache, v_cache, *rest = args
    if _is_safe_to_write(k_cache) and _is_safe_to_write(v_cache):
        return mode.__torch_dispatch__(op, types, args, kwargs)
    with mode:
        k_copy, v_copy = _copy(k_cache), _copy(v_cache)
    results = mode.__torch_dispatch__(op, types, (q, k, v, k_copy, v_copy, *rest), kwargs)
    with mode:
        k_cache.copy_(k_copy)
        v_cache.copy_(v_copy)
    return results


def _copy(cache: Any) -> torch.Tensor:
    """Inductor would remove a plain clone, and then read the slice from the start of its base."""
    return torch.cat([cache, cache[:1]])[:-1]


def _is_safe_to_write(cache: Any) -> bool:
    base, offset = dispatch.base_in_graph(cache), cache.storage_offset()
    dynamic = any(isinstance(size, torch.SymInt) for size in (*cache.shape, *cache.stride()))
    keeps_offset = base is cache or (isinstance(offset, int) and not (dynamic and offset))
    return keeps_offset and dispatch.has_own_storage(base)


torch.library.register_torch_dispatch(AppendCall.overload, dispatch.FunctionalTensorMode, _functionalise, lib=library)
library.impl("_attention_append", _count_the_write, "ADInplaceOrView", with_keyset=True)

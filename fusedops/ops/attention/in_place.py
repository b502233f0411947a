"""`_attention_append`, which writes the caches in place."""

from typing import Any

import torch

from fusedops.ops.attention.calls import AppendCall
from fusedops.ops.writes import register_writes


def _append_to_copies(mode: Any, call: Any) -> Any:
    with mode:
        copies = call.replace(k_cache=_copy(call.k_cache), v_cache=_copy(call.v_cache))
    results = mode.__torch_dispatch__(call.overload, (type(call.q),), copies.arguments(), {})
    with mode:
        call.k_cache.copy_(copies.k_cache)
        call.v_cache.copy_(copies.v_cache)
    return results


def _copy(cache: Any) -> torch.Tensor:
    """Inductor would remove a plain clone, and then read the slice from the start of its base."""
    return torch.cat([cache, cache[:1]])[:-1]


register_writes(AppendCall, ("k_cache", "v_cache"), _append_to_copies)

"""Our experts on transformers' experts interface."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from fusedops.internals.huggingface import gate_of, norm_after_experts
from fusedops.ops.experts import experts
from fusedops.ops.experts.calls import ExpertSumCall, GroupedLinearCall

_linear, _sum = GroupedLinearCall.overload, ExpertSumCall.overload
_gates: WeakKeyDictionary[nn.Module, tuple[object, dict[str, Any] | None]] = WeakKeyDictionary()


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Under a compile the steps stay apart, and the rewrite reads the gate from the graph."""
    device = hidden_states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else module.down_proj.dtype
    x, norm = hidden_states.to(dtype), norm_after_experts(module)
    up, up_bias = _layer(module, "gate_up_proj" if module.has_gate else "up_proj", dtype)
    down, down_bias = _layer(module, "down_proj", dtype)
    if not torch.compiler.is_compiling() and norm is None and (gate := _known_gate(module, up)):
        return experts(x, top_k_index, top_k_weights, up, down, up_bias, down_bias, **gate).to(hidden_states.dtype)

    inner = gate_of(module)(_linear(x, top_k_index, up, up_bias, True))
    rows = _linear(inner.to(dtype), top_k_index, down, down_bias, False)
    rows = rows if norm is None else norm(rows, top_k_index.flatten().clamp(0, len(up) - 1))
    return _sum(rows, top_k_index, top_k_weights, len(up)).to(hidden_states.dtype)


def _layer(module: Any, name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    weight = getattr(module, name).to(dtype)
    bias = getattr(module, f"{name}_bias").to(dtype) if module.has_bias else None
    return weight.mT if module.is_transposed else weight, bias


def _known_gate(module: Any, up: Tensor) -> dict[str, Any] | None:
    """It is read again when the function, the activation or one of the module's numbers has changed."""
    gate = gate_of(module)
    numbers = [x for x in vars(module).values() if isinstance(x, int | float)]
    state = getattr(gate, "__func__", gate), getattr(module, "act_fn", None), numbers
    if module not in _gates or _gates[module][0] != state:
        _gates[module] = state, _read_gate(gate, up.detach().new_empty(2, up.shape[1]))
    return _gates[module][1]


def _read_gate(gate: Callable[[Tensor], Tensor], product: Tensor) -> dict[str, Any] | None:
    from fusedops.patterns.experts.gate import known_gate  # it imports Inductor

    try:
        with torch.no_grad(), torch.autocast(product.device.type, enabled=False):
            graph = make_fx(lambda x: gate(x), tracing_mode="fake", pre_dispatch=True)(product).graph
    except (RuntimeError, AssertionError):  # it reads its input's values, or has weights of its own
        return None
    return known_gate(next(iter(graph.nodes)), graph.output_node().all_input_nodes[0])

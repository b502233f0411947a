"""One layer of Qwen3-MoE's experts, forward and backward, beside compiled stock and, if it is installed, Liger."""

import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import grouped_mm_experts_forward
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import fusedops
from benchmarks.case import Function, inductor
from benchmarks.result import Result
from benchmarks.workloads import qwen3_moe
from fusedops.cli.measure import median_of_turns, relative_error, round_milliseconds

TOKENS = 8192


def routings(experts: int, chosen: int) -> dict[str, Tensor]:
    """Skewed, an expert's popularity falls as one over its rank."""
    generator = torch.Generator().manual_seed(0)
    shares = {"even": torch.ones(experts), "skewed": 1 / (1 + torch.randperm(experts, generator=generator))}
    return {name: each.expand(TOKENS, -1).multinomial(chosen, generator=generator) for name, each in shares.items()}


def contenders_for(layer: Any) -> dict[str, Function]:
    up, down = layer.gate_up_proj, layer.down_proj
    found: dict[str, Function] = {"compiled stock": inductor(partial(grouped_mm_experts_forward, layer))}
    if importlib.util.find_spec("liger_kernel"):
        from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

        found["Liger"] = lambda x, indices, weights: LigerFusedMoEFunction.apply(x, up, down, indices.int(), weights)
    return found | {"fusedops": lambda *routed: fusedops.experts(*routed, up, down)}  # type: ignore[call-arg]


def _step(function: Function, layer: Any, x: Tensor, indices: Tensor, weights: Tensor, dy: Tensor) -> list[Tensor]:
    x, weights = (each.detach().requires_grad_() for each in (x, weights))
    y = function(x, indices, weights)
    return [y.detach(), *torch.autograd.grad(y, [x, weights, *layer.parameters()], dy)]


def run(device: torch.device) -> Iterator[Result]:
    if device.type != "cuda":
        return
    config = qwen3_moe()
    config._experts_implementation = "grouped_mm"
    torch.manual_seed(0)
    with device:
        wide = Qwen3MoeExperts(config)
        layer = Qwen3MoeExperts(config).bfloat16()
        for parameter in layer.parameters():
            torch.nn.init.normal_(parameter, std=parameter.shape[2] ** -0.5)
        wide.load_state_dict(layer.state_dict())
        x, dy = torch.randn(2, TOKENS, config.hidden_size).bfloat16()
        weights = torch.randn(TOKENS, config.num_experts_per_tok).softmax(-1).bfloat16()
    contenders = contenders_for(layer)
    operations = 6 * weights.numel() * sum(parameter[0].numel() for parameter in layer.parameters())

    for name, choices in routings(config.num_experts, config.num_experts_per_tok).items():
        indices = choices.to(device)
        exact = _step(wide, wide, x.float(), indices, weights.float(), dy.float())
        steps = {key: partial(_step, each, layer, x, indices, weights, dy) for key, each in contenders.items()}
        errors = {key: max(map(relative_error, step(), exact)) for key, step in steps.items()}
        times = median_of_turns({key: partial(round_milliseconds, step, device) for key, step in steps.items()})
        rates = {"TFLOP/s": operations / times["fusedops"] / 1e9}
        yield Result("experts", f"{name} routing", "ms", times, errors, 2 * errors["compiled stock"], {"rates": rates})

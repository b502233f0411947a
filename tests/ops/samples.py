"""One valid call of every op, as keyword arguments."""

from functools import partial

import pytest
import torch

from fusedops import _native
from fusedops.ops.library import TYPE_NUMBERS
from tests.tensors import offsets, random


def samples(device, dtype=torch.float16):
    make = partial(random, device=device, dtype=dtype)
    wide, own = map(TYPE_NUMBERS.index, (torch.float32, dtype))
    heads = {name: make(2, 70, count, 32).transpose(1, 2) for name, count in zip("qkv", (4, 2, 2), strict=True)}
    packed = {name: x[0].transpose(0, 1) for name, x in heads.items()}
    ends = offsets([30, 40], device)
    lengths = {"cu_seqlens_q": ends, "cu_seqlens_k": ends, "max_seqlen_q": 40, "max_seqlen_k": 40}
    mask = torch.rand(2, 1, 70, 70, device=device) > 0.3
    bits, blocks = torch.ops.fusedops._attention_plan(mask)
    planned = {"scale": None, "softcap": 0.0, "lowest_offset": None, "highest_offset": 0, "plan_bits": bits}
    planned |= {"plan_blocks": blocks, "bias": None, "second_bias": None, "empty_rows": None}
    norm = {"x": make(5, 3, 64).transpose(0, 1), "weight": make(64), "bias": make(64)}
    added = norm | {"residual": make(3, 5, 64)}
    general = added | {"eps": 1e-5, "centered": True, "dtype": wide}
    turned = {"q": heads["q"], "k": heads["k"].contiguous(), "cos": make(1, 1, 70, 16), "sin": make(1, 1, 70, 16)}
    layer = {"x": make(3, 5, 64), "weight": make(32, 64), "bias": make(32), "activation": "gelu"}
    caches = {name: make(2, 2, 90, 32) for name in ("k_cache", "v_cache")} | {"slots": torch.arange(70, device=device)}
    gains = {"interleaved": False, "per_channel": False, "q_dtype": own, "q_gain": make(32), "k_gain": make(32)}
    packing = {
        "offsets": ends,
        "positions": torch.arange(70, device=device) % 50,
        "lowest_offset": -9,
        "highest_offset": 0,
    }
    unplanned = {"padded_length": 50, "scale": None, "softcap": 0.0, "plan_bits": None, "plan_blocks": None}
    siblings = {"weight0": make(32, 64), "bias0": make(32), "weight1": make(8, 64), "bias1": None, "gain": make(64)}
    absent = ["bias", "empty_rows", "plan_bits", "plan_blocks", "query_offsets", "key_offsets", "positions"]
    training = heads | dict.fromkeys([*absent, "lowest_offset", "highest_offset", "scale"])
    training |= {"mask": mask, "seed": torch.ones(1, dtype=torch.int64, device=device), "max_queries": 0, "max_keys": 0}
    training |= {"causal": True, "window_left": -1, "window_right": -1, "softcap": 0.0, "dropout_p": 0.1}
    flash = heads | {"plan_bits": bits, "plan_blocks": blocks, "bias": make(4, 70, 70), "highest_offset": 9}
    outer = {"d_out": make(2, 4, 70, 32), "out": make(2, 4, 70, 32), "log_sums": make(2, 4, 70, 2).float() + 4}
    appended = {name: make(2, 3, 2, 32) for name in "qkv"} | {
        name: make(2, 16, 2, 32) for name in ("k_cache", "v_cache")
    }
    appended |= {"cos": make(16, 8), "sin": make(16, 8)}
    choices = {"indices": torch.randint(4, (5, 2), device=device)}
    routed = {"x": make(5, 32), **choices, "weights": make(5, 2), "gate_up_bias": make(4, 48), "down_bias": make(4, 32)}
    routed |= {"gate_up_weight": make(4, 48, 32, scale=0.2), "down_weight": make(4, 24, 32, scale=0.2).mT}
    among = choices | {"experts": 4}
    gated = layer | {"up_weight": make(32, 64), "up_bias": make(32)}
    projected = {
        "x": make(3, 5, 64),
        "weight": make(32, 64),
        "bias": make(32),
        "residual": make(5, 3, 32).transpose(0, 1),
    }
    projected |= {"gain": make(32), "shift": make(32), "eps": 1e-5, "centered": True}
    target = torch.randint(32, (3, 5), device=device)
    loss = {"x": make(3, 5, 64), "weight": make(32, 64, scale=0.1), "target": target, "bias": make(32)}
    row_loss = {"target": target.flatten(), "ignore_index": 3}
    undone = {name: make(3, 5, 64) for name in ("dy", "d_total", "dy_copy", "total")} | {
        "weight": make(64),
        "seed": None,
    }
    undone |= {"eps": 1e-5, "centered": True, "weight_offset": 0.0, "dropout_p": 0.0, "x_dtype": own}
    return {
        "attention": heads | {"mask": mask, "causal": True},
        "attention_varlen": packed | lengths,
        "layer_norm": norm,
        "rms_norm": norm,
        "add_layer_norm": added,
        "add_rms_norm": added,
        "rotary": turned,
        "rotary_": turned,
        "linear": layer | {"residual": make(3, 5, 32)},
        "gated_linear": {"x": make(3, 5, 64), "gate_weight": make(32, 64), "up_weight": make(32, 64)},
        "matmul": {"a": make(3, 5, 64), "b": make(3, 64, 8), "bias": make(8), "c": make(5, 8), "beta": 0.5},
        "linear_cross_entropy": loss,
        "experts": routed,
        "_experts": routed,
        "_experts_forward": routed,
        "_experts_linear": choices | {"x": make(5, 32), "weight": make(4, 8, 32), "bias": make(4, 8), "by_token": True},
        "_experts_sum": among | {"rows": make(10, 32), "weights": make(5, 2)},
        "_experts_weight_gradient": among
        | {"left": make(5, 32), "right": make(10, 8), "left_by_token": True, "right_by_token": False},
        "_experts_gate_backward": among | {"d_inner": make(10, 8), "before": make(10, 16), "weights": make(5, 2)},
        "_experts_choose": {"scores": make(5, 40), "chosen": 3, "softmax": True, "normalise": True, "dtype": wide},
        "_flash_attention": flash | {"with_lse": True, "with_log_sums": True},
        "_differentiable_attention": heads | {"v": make(2, 2, 70, 16), "sinks": make(4), "with_lse": True},
        "_attention_append": appended | {"lengths": ends[:2] // 6, "table": ends[:2, None] // 30},
        "_flash_attention_backward": outer
        | {"for_biases": True, "sinks": make(4), "d_lse": make(2, 4, 70).float()}
        | flash,
        "_attention_forward": training,
        "_attention_backward": outer | {"for_biases": True, "reproducible": False} | training,
        "_norm_backward": undone | {"residual_dtype": None, "weight_dtype": wide, "bias_dtype": own},
        "_linear_forward": gated | {"residual": None},
        "_linear_gradients": {"dy": make(3, 5, 32), "x": make(3, 5, 64), "weight": make(32, 64), "for_bias": True},
        "_linear_backward": {"dy0": make(9, 32), "weight0": make(32, 64), "dy1": make(9, 8), "weight1": make(8, 64)},
        "_linear_activation_backward": {name: make(3, 5, 32) for name in ("dy", "before", "up")}
        | {"activation": "silu", "for_bias": True, "for_up_bias": False},
        "_linear_loss": {"logits": make(15, 48), "classes": 32, "weights": make(15).float()} | row_loss,
        "_linear_log_sums": {"logits": make(15, 33)} | row_loss,
        "_linear_cross_entropy": loss | row_loss | {"x": make(15, 64), "row_weights": make(15).float(), "for_x": True},
        "_linear_count_targets": row_loss | {"classes": 32},
        "_attention_plan": {"mask": mask},
        "_attention": heads | planned,
        "_attention_kept_rows": {"kept": mask[0, 0, :5]},
        "_attention_rows": {"rows": packing["positions"] * 2, "positions": packing["positions"], "count": ends[-1:]},
        "_packed_attention_plan": packing | {"mask": mask},
        "_packed_attention": packed | packing | unplanned | {"bias": make(4, 50, 50), "second_bias": None},
        "_cache_rotary": turned | caches | gains | {"v": heads["v"]},
        "_sibling_linear": siblings | {"x": make(3, 5, 64)},
        "_linear_rotary": {"x": make(3, 5, 64), "weight0": make(128, 64), "bias0": make(128), "weight1": make(64, 64)}
        | dict.fromkeys(["bias1", "weight2", "bias2"])
        | {"cos": make(1, 5, 32), "sin": make(1, 5, 32), "q_heads": 2, "k_heads": 1},
        "_linear_cache_rotary": {"x": make(2, 1, 64), "cos": make(1, 1, 32), "sin": make(1, 1, 32), "x_gain": make(64)}
        | {f"weight{i}": make(64, 64) for i in range(3)}
        | {"bias0": make(64), "bias1": None, "bias2": None, "slots": torch.tensor([3], device=device)}
        | {"k_cache": make(2, 1, 5, 64), "v_cache": make(2, 1, 5, 64)},
        "_linear_into": {"x": make(2, 5, 64), "start": 3, "cos": make(1, 5, 32), "sin": make(1, 5, 32)}
        | {f"weight{i}": make(64, 64) for i in range(3)}
        | {"bias0": make(64), "bias1": None, "bias2": None, "q_heads": 1, "k_heads": 1, "interleaved": True}
        | {f"out{i}": make(2, 9, 64) for i in range(3)},
        "_linear_norm": projected,
        "_linear_add_norm": projected,
        "_norm_rotary": {"x": make(3, 5, 64), "weight": make(64), "eps": 0.1, "weight_offset": 0.0}
        | {"cos": make(1, 5, 16), "sin": make(1, 5, 16)},
        "_norm": general,
        "_add_norm": general | {"gate": make(3, 1, 64)},
        "_norm_float8": general | {"weight_offset": 0.0, "rounds_scale": False, "lifts_zero": True},
        "_add_norm_and_copy": general | {"weight_offset": 0.0, "dropout_p": 0.0, "seed": None, "copy_dtype": own},
        "_rotary": turned | {"interleaved": False, "per_channel": True, "q_dtype": own, "k_dtype": wide},
        "_linear": gated,
    }


NAMES = list(samples("cpu"))
PUBLIC = [name for name in NAMES if not name.startswith("_")]
DIFFERENTIABLE = [name for name in PUBLIC if name != "rotary_"]


def op(name):
    return getattr(torch.ops.fusedops, name).default


def sample_of(device, name):
    """Skips the test of an op that this card lacks."""
    if name == "_norm_float8" and device != "cpu" and _native.Card.of_device(0).arch != 90:
        pytest.skip("only Hopper has it")
    return samples(device)[name]

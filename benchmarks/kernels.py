"""Each kernel beside its fastest peers."""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops
from benchmarks import attention
from benchmarks.case import Case, Function, inductor, measure
from benchmarks.result import Result


def linear(gpu: bool) -> Iterator[Case]:
    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.gelu(F.linear(x, weight, bias))

    def gated(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(x @ gate.T) * (x @ up.T)

    on_gpu = [(16384, 768, 3072), (16384, 768, 2304), (16384, 3072, 768), (8192, 2048, 8192)]
    for m, k, n in on_gpu if gpu else [(2048, 384, 1536)]:
        ours, bare = partial(fusedops.linear, activation="gelu"), {"bare products": F.linear}
        shapes, peers = [(m, k), (n, k), (n,)], {"Inductor": inductor(plain)}
        yield Case(f"GELU {m} x {k} x {n}", shapes, ours, plain, peers, bare, 2 * m * k * n, {1: k**-0.5})
    for m, k, n in [(8192, 2048, 8192), (16384, 1024, 3072)] if gpu else [(512, 576, 1536)]:
        both: dict[str, Function] = {"bare products": lambda x, gate, up: (x @ gate.T, x @ up.T)}
        shapes, peers, scales = [(m, k), (n, k), (n, k)], {"Inductor": inductor(gated)}, dict.fromkeys((1, 2), k**-0.5)
        yield Case(f"SwiGLU {m} x {k} x {n}", shapes, fusedops.gated_linear, gated, peers, both, 4 * m * k * n, scales)


def _with_bias(m: int, k: int, n: int) -> Case:
    shapes, peers = [(m, k), (n, k), (n,)], {"cuBLAS": F.linear}
    return Case(f"{m} x {k} x {n}", shapes, fusedops.linear, F.linear, peers, {}, 2 * m * k * n, {1: k**-0.5})


def linear_middling(gpu: bool) -> Iterator[Case]:
    """Too many rows for the few-rows kernel, and too few to fill the card."""
    layers = [(768, 768), (768, 3072), (3072, 768), (2048, 2048), (2048, 8192), (8192, 2048)] if gpu else []
    for (k, n), m in itertools.product(layers, (72, 300, 2560)):
        yield _with_bias(m, k, n)


def linear_fp32(gpu: bool) -> Iterator[Case]:
    for m, k, n in [(4096, 768, 768), (4096, 768, 2304), (4096, 3072, 768)] if gpu else ():
        yield replace(_with_bias(m, k, n), dtype=torch.float32)


def siblings(gpu: bool) -> Iterator[Case]:
    def apart(x: Tensor, *weights: Tensor) -> list[Tensor]:
        return [F.linear(x, weight) for weight in weights]

    def together(x: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Any:
        return torch.ops.fusedops._sibling_linear(x, q, None, k, None, v, None)

    widths = [(768, 768), (2048, 512), (4096, 1024)] if gpu else []
    for (width, kv_width), rows in itertools.product(widths, (1, 16, 128, 1024, 8192)):
        shapes = [(rows, width), (width, width), (kv_width, width), (kv_width, width)]
        name, scales = f"{rows} x {width} x ({width} + 2 x {kv_width})", dict.fromkeys((1, 2, 3), width**-0.5)
        yield Case(
            name, shapes, together, apart, {"cuBLAS": apart}, {}, 2 * rows * width * (width + 2 * kv_width), scales
        )


def norm(gpu: bool) -> Iterator[Case]:
    def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias)

    def rms_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, 1e-6) + bias

    def adding(plain: Function) -> Function:
        return lambda x, residual, *rest: (plain(x + residual, *rest), x + residual)

    for rows, width in [(16384, 768), (8192, 2048), (8192, 8192)] if gpu else [(2048, 384)]:
        for plain, adds in itertools.product((layer_norm, rms_norm), (True, False)):
            name, reference = "add_" * adds + plain.__name__, adding(plain) if adds else plain
            shapes = [(rows, width)] * (1 + adds) + 2 * [(width,)]
            yield Case(
                f"{name} {rows} x {width}",
                shapes,
                getattr(fusedops, name),
                reference,
                {"Inductor": inductor(reference)},
            )


def rotary(gpu: bool) -> Iterator[Case]:
    def plain(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        return [torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in (q.chunk(2, -1), k.chunk(2, -1))]

    for batch, length, heads, kv_heads, dim in (
        [(4, 2048, 32, 8, 64), (16, 1024, 16, 8, 128)] if gpu else [(1, 512, 9, 3, 64)]
    ):
        shapes = [(batch, length, heads, dim), (batch, length, kv_heads, dim)] + 2 * [(1, length, 1, dim // 2)]
        name = f"{batch} x {length}, {heads} + {kv_heads} heads of {dim}"
        yield Case(name, shapes, fusedops.rotary, plain, {"Inductor": inductor(plain)})


SUITES = {
    suite.__name__.replace("_", "-"): suite
    for suite in (*attention.SUITES, linear, linear_middling, linear_fp32, siblings, norm, rotary)
}


@torch.no_grad()
def run(suite: str, device: torch.device) -> Iterator[Result]:
    for case in SUITES[suite](device.type == "cuda"):
        torch.compiler.reset()
        # A backward runs on its forward's stream, and a CUDA graph cannot be captured on the default one.
        with torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else nullcontext():
            result = measure(suite, case, device)
        yield result

"""Each kernel beside its fastest peers."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import fusedops
from benchmarks.result import Result
from benchmarks.timing import Backward, Inputs, input_sets, microseconds
from benchmarks.workloads import ragged_lengths
from fusedops.cli.measure import relative_error

Function = Callable[..., Any]


@dataclass
class Case:
    name: str
    shapes: Sequence[tuple[int, ...]]
    ours: Function
    reference: Function  # plain PyTorch, in any type
    peers: dict[str, Function]
    yardsticks: dict[str, Function] = field(default_factory=dict)  # timed beside them, but computing something else
    operations: float = 0  # without them, the case is bound by memory
    scales: dict[int, float] = field(default_factory=dict)  # by input, where it is not 1
    dtype: torch.dtype | None = None
    sample: Callable[[Tensor], Tensor] = lambda x: x  # the part of each input and of the result that is checked
    backward: bool = False  # the last input is then the result's gradient, and the backward alone is timed


def inductor(function: Function) -> Function:
    return torch.compile(function, dynamic=False)


def sdpa(backend: SDPBackend, causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def dense_attention(gpu: bool, backends: dict[str, SDPBackend], dtype: torch.dtype | None = None) -> Iterator[Case]:
    tokens, width, lengths = (16384, 2048, (512, 2048, 8192)) if gpu else (2048, 512, (256, 1024))
    for dim, length, causal in itertools.product((64, 128), lengths[:2] if dtype else lengths, (False, True)):
        yield Case(
            f"head {dim}, length {length}" + ", causal" * causal,
            3 * [(tokens // length, width // dim, length, dim)],
            partial(fusedops.attention, causal=causal),
            partial(sdpa, SDPBackend.MATH, causal),
            {name: partial(sdpa, backend, causal) for name, backend in backends.items()},
            operations=4 * tokens * length * width / (1 + causal),
            dtype=dtype,
            sample=lambda x: x[-1:, -2:],
        )


def attention(gpu: bool) -> Iterator[Case]:
    cudnn = {"cuDNN": SDPBackend.CUDNN_ATTENTION} if gpu else {}
    return dense_attention(gpu, cudnn | {"PyTorch flash": SDPBackend.FLASH_ATTENTION})


def attention_backward(gpu: bool) -> Iterator[Case]:
    for case in attention(gpu):
        yield replace(case, shapes=[*case.shapes, case.shapes[0]], operations=2.5 * case.operations, backward=True)


def attention_mask(gpu: bool) -> Iterator[Case]:
    """A causal mask as a dense boolean tensor, which each call has to read."""
    for case in attention(gpu):
        if case.name.endswith("causal"):
            length = case.shapes[0][2]
            mask = torch.ones(length, length, dtype=torch.bool, device="cuda" if gpu else "cpu").tril()
            peers: dict[str, Function] = {"PyTorch": partial(F.scaled_dot_product_attention, attn_mask=mask)}
            yield replace(
                case, ours=partial(fusedops.attention, mask=mask), peers=peers, yardsticks={"causal=True": case.ours}
            )


def attention_short(gpu: bool) -> Iterator[Case]:
    """Sentences, as an embedding model gets them."""
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "PyTorch flash": SDPBackend.FLASH_ATTENTION}
    for dim, length in itertools.product((32, 64), (16, 32, 64, 128)) if gpu else ():
        yield Case(
            f"head {dim}, length {length}",
            3 * [(32768 // length, 12, length, dim)],
            fusedops.attention,
            partial(sdpa, SDPBackend.MATH, False),
            {name: partial(sdpa, backend, False) for name, backend in backends.items()},
            operations=4 * 32768 * length * 12 * dim,
            sample=lambda x: x[-8:],
        )


def attention_fp32(gpu: bool) -> Iterator[Case]:
    if gpu:
        yield from dense_attention(gpu, {"PyTorch": SDPBackend.EFFICIENT_ATTENTION}, torch.float32)


def varlen(gpu: bool) -> Iterator[Case]:
    if not gpu:
        return
    from torch.nn.attention.varlen import varlen_attn

    generator = torch.Generator().manual_seed(0)
    torch.randint(1000, 20000, (64, 512), generator=generator)  # so that the lengths are bert-64x512-ragged's
    batches = {
        "64 ragged": ragged_lengths(64, 512, generator).tolist(),
        "1024 ragged": ragged_lengths(1024, 64, generator).tolist(),
        "one of 8192, 256 of 16": [8192] + [16] * 256,
    }

    def one_by_one(lengths: list[int], *tensors: Tensor) -> Tensor:
        pieces = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in tensors), strict=True)
        return torch.cat([F.scaled_dot_product_attention(*piece) for piece in pieces], 2)[0].transpose(0, 1)

    def packed(function: Function, lengths: list[int]) -> Function:
        ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")
        return lambda q, k, v: function(q, k, v, ends, ends, max(lengths), max(lengths))

    for name, lengths in batches.items():
        yield Case(
            f"{name} ({sum(lengths)} tokens)",
            3 * [(sum(lengths), 12, 64)],
            packed(fusedops.attention_varlen, lengths),
            partial(one_by_one, lengths),
            {"varlen_attn": packed(varlen_attn, lengths)},
            operations=4 * 768 * sum(length**2 for length in lengths),
            sample=lambda x: x[:, :2],
        )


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


ATTENTION = attention, attention_mask, attention_short, attention_backward, attention_fp32, varlen
SUITES = {suite.__name__.replace("_", "-"): suite for suite in (*ATTENTION, linear, siblings, norm, rotary)}


@torch.no_grad()
def run(suite: str, device: torch.device) -> Iterator[Result]:
    for case in SUITES[suite](device.type == "cuda"):
        torch.compiler.reset()
        # A backward runs on its forward's stream, and a CUDA graph cannot be captured on the default one.
        with torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else nullcontext():
            result = _measure(suite, case, device)
        yield result


def _measure(suite: str, case: Case, device: torch.device) -> Result:
    dtype = case.dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)

    def make() -> Inputs:
        return [(torch.randn(s, device=device) * case.scales.get(i, 1)).to(dtype) for i, s in enumerate(case.shapes)]

    sets, contenders = input_sets(make), case.peers | {"fusedops": case.ours}
    reference = case.reference
    if case.backward:
        reference, contenders = Backward(reference), {name: Backward(each) for name, each in contenders.items()}
    exact = tree_leaves(reference(*(case.sample(x).double() for x in sets[0])))
    results = {name: tree_leaves(function(*sets[0])) for name, function in contenders.items()}
    errors = {name: sum(map(relative_error, map(case.sample, each), exact)) for name, each in results.items()}

    if case.operations:
        times = microseconds(contenders | case.yardsticks, sets)
        rates = {"TFLOP/s": case.operations / times["fusedops"] / 1e6}
    else:
        # The yardstick is one plain copy that reads and writes as many bytes as the op's results hold.
        count = sum(x.numel() for x in results["fusedops"])
        sets = [[*inputs, torch.randn(count, device=device, dtype=dtype)] for inputs in sets]
        timed = {name: partial(_without_last, function) for name, function in contenders.items()}
        times = microseconds(timed | {"copy": lambda *inputs: inputs[-1].clone()}, sets)
        rates = {
            "TB/s": 2 * count * dtype.itemsize / times["fusedops"] / 1e6,
            "of copy": times["copy"] / times["fusedops"],
        }
    allowed = 2 * min(errors[name] for name in case.peers) + torch.finfo(dtype).eps / 2
    return Result(suite, case.name, "us", times, errors, allowed, {"rates": rates})


def _without_last(function: Function, *inputs: Tensor) -> Any:
    return function(*inputs[:-1])

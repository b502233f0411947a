"""`flex_attention` calls. Eager mode runs them in plain PyTorch, which is the reference."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

from fusedops.patterns.attention import flex
from tests import reference
from tests.accuracy import assert_accurate, gradients, widen
from tests.rewrite.harness import Rewritten, check, launches
from tests.rewrite.models import LAYERS, batch, build
from tests.tensors import need_attention, random

LENGTH = 300


@pytest.fixture
def qkv(device):
    need_attention(device, torch.float32)
    return [random(2, heads, LENGTH, 32, device=device, dtype=torch.float32) for heads in (4, 2, 2)]


def causal(b, h, q, k):
    return q >= k


def of(*args, **options):
    return flex_attention(*args, enable_gqa=True, **options)


def blocks(rule, device, samples=None, heads=None, **options):
    return create_block_mask(rule, samples, heads, LENGTH, LENGTH, device=device, **options)


SCORE_MODS = {
    "none": lambda table: None,
    "softcap": lambda table: lambda s, b, h, q, k: 3 * torch.tanh(s / 3),
    "a band": lambda table: lambda s, b, h, q, k: torch.where((q >= k) & (q - k < 40), s, -math.inf),
    "a bias": lambda table: lambda s, b, h, q, k: s + table[b, h, q, k],
    "a bias, index by index": lambda table: lambda s, b, h, q, k: s + table[b][0][q][k],
    "a bias, transposed": lambda table: lambda s, b, h, q, k: s + table[1, h, k, q],
    "a bias by distance": lambda table: lambda s, b, h, q, k: s * 0.5 - table[0, h, 0, 0].abs() * (q - k).abs() / 50,
    "a scale by head": lambda table: lambda s, b, h, q, k: s * table[0, h, 0, 0],
}


@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_mods(qkv, device, name):
    table = torch.randn(3, 4, LENGTH + 5, LENGTH + 9, device=device)
    backend = check(lambda q, k, v, table: of(q, k, v, SCORE_MODS[name](table)), *qkv, table, attention=1)
    assert not backend.calls("_attention_plan")


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["causal", "documents", "by head", "small blocks"])
def test_block_masks(qkv, device, name, dynamic):
    """Some queries see no key. Two calls share one plan."""
    numbers = torch.randint(40, (2, LENGTH), device=device).eq(0).cumsum(1)
    mask = {
        "causal": lambda: blocks(causal, device),
        "documents": lambda: blocks(lambda b, h, q, k: (numbers[b, q] == numbers[b, k]) & (q > k), device, 2),
        "by head": lambda: blocks(lambda b, h, q, k: (q - k).abs() <= 60 * h, device, None, 4),
        "small blocks": lambda: blocks(causal, device, BLOCK_SIZE=(64, 32)),
    }[name]()
    backend = check(
        lambda q, k, v: (of(q, k, v, block_mask=mask), of(-q, k, v, block_mask=mask)),
        *qkv,
        attention=2,
        dynamic=dynamic,
    )
    assert len(backend.calls("_attention_plan")) == 1


def test_listed_blocks_count_as_in_the_compiled_kernel(qkv, device):
    """A full block ignores the mask_mod, and a block that is not listed is hidden."""
    lists = [
        torch.tensor([[x]], dtype=torch.int32, device=device) for x in ([1, 1, 0], [[0, 2, 1], [1, 0, 2], [0, 1, 2]])
    ]
    full = torch.ones_like(lists[0]), torch.full_like(lists[1], 2)
    mask = BlockMask.from_kv_blocks(*lists, *full, mask_mod=causal, seq_lengths=(LENGTH, LENGTH))
    q, k = torch.arange(LENGTH, device=device)[:, None], torch.arange(LENGTH, device=device)
    shown = ((q // 128 == k // 128) & (q >= k)) | (k >= 256)
    actual = torch.compile(of, backend=Rewritten(), fullgraph=True)(*qkv, block_mask=mask)
    assert_accurate(actual, reference.attention(*qkv, shown), reference.attention(*widen(qkv), shown))


def with_lse(q, k, v, mask):
    out, aux = of(q, k, v, block_mask=mask, return_aux=AuxRequest(lse=True))
    return out, aux.lse


def test_the_log_sum_exp(qkv, device):
    mask = blocks(causal, device)
    check(lambda *qkv: with_lse(*qkv, mask), *qkv, attention=1)


@pytest.mark.gpu
def test_gradients():
    need_attention("cuda", torch.float32)
    qkv, mask = [torch.randn(2, heads, LENGTH, 32, device="cuda") for heads in (4, 2, 2)], blocks(causal, "cuda")
    with torch.enable_grad():
        plain = [gradients(reference.attention, *x, causal=True, return_lse=True) for x in (qkv, widen(qkv))]
        compiled = torch.compile(lambda *qkv: with_lse(*qkv, mask), backend="fusedops", fullgraph=True)
        gradients(compiled, *qkv)
        actual, ran = launches(gradients, compiled, *qkv)
    assert ran["attention"] == 1
    assert_accurate(actual, *plain)


@pytest.mark.parametrize(
    ("reason", "score_mod"),
    [
        ("only Inductor can compile", lambda s, b, h, q, k: s.relu()),
        ("only Inductor can compile", lambda s, b, h, q, k: s.abs()),
        ("scaled by something other than a constant", lambda s, b, h, q, k: s * (k % 2)),
        ("too large to store", lambda s, b, h, q, k: s + (q - k) / (9 + h)),
    ],
)
def test_what_stays_with_inductor(monkeypatch, qkv, reason, score_mod):
    monkeypatch.setattr(flex, "ALWAYS_SMALL_BYTES", 1 << 20)
    check(lambda q, k, v: of(q, k, v, score_mod) + torch.rms_norm(q, [32]), *qkv, norm=1, skipped=reason)


@pytest.mark.parametrize("name", ["llama", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_a_model_that_asks_for_flex_attention(device, name, reports):
    need_attention(device, torch.float32)
    model, given = build(name, device, attn_implementation="eager"), batch(device) | {"use_cache": False}
    real, expected = given["attention_mask"].bool(), model(**given)[0]
    model.set_attn_implementation("flex_attention")
    output = torch.compile(model, backend="fusedops")(**given)
    assert sum(report.fused["attention"] for report in reports) == LAYERS
    torch.testing.assert_close(output[0][real], expected[real], atol=1e-4, rtol=1e-4)

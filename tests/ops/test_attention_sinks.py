"""Sinks, and the log-sum-exp as a result."""

import math

import pytest
import torch

import fusedops
from tests import reference
from tests.accuracy import assert_accurate, check_gradients, check_op, widen
from tests.tensors import need_attention, random

LENGTHS = [(113, 203), (260, 130), (20, 29), (70, 90), (1, 90), (3, 1500), (1, 9000)]


@pytest.fixture
def sinks(device, dtype):
    return random(16, device=device, dtype=dtype, scale=2.0) + 2


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_prefill_and_decoding(qkv, sinks, dim, has_sinks):
    for queries, keys in LENGTHS:
        inputs, options = qkv(queries, keys, dim, heads=16), {"sinks": sinks if has_sinks else None, "causal": True}
        out, _ = check_op("attention", *inputs, **options, return_lse=True)
        assert torch.equal(out, fusedops.attention(*inputs, **options))


@pytest.mark.slow_unless("bf16")
def test_more_work_than_sms(qkv, sinks):
    check_op("attention", *qkv(400, 400, batch=4, heads=16), sinks=sinks, return_lse=True)
    check_op("attention", *qkv(400, 400, batch=4, heads=16), sinks=sinks, causal=True, window_left=127)


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("options", [{}, {"causal": True, "window_left": 30}, {"softcap": 3.0}], ids=str)
def test_gradients(qkv, sinks, options, return_lse):
    check_gradients("attention", *qkv(150, 120, heads=16), sinks=sinks, return_lse=return_lse, **options)


@pytest.mark.parametrize("dim", [64, 128, 160])
def test_gradients_through_the_log_sum_exp(qkv, dim):
    check_gradients("attention", *qkv(150, 120, dim), causal=True, return_lse=True)


def test_the_log_sum_exp_alone_has_a_gradient(qkv):
    def of(attention, q, k, v):
        q, k = (x.detach().requires_grad_() for x in (q, k))
        return torch.autograd.grad(attention(q, k, v, return_lse=True)[1].sum(), (q, k))

    inputs = qkv()
    assert_accurate(
        of(fusedops.attention, *inputs), of(reference.attention, *inputs), of(reference.attention, *widen(inputs))
    )


def test_packed(packed, sinks):
    inputs = packed([5, 200, 0, 30, 130], [300, 17, 40, 0, 130], heads=16, spare=9)
    check_gradients("attention_varlen", *inputs, causal=True, sinks=sinks, return_lse=True)


@pytest.mark.parametrize("queries", [2, 70])
def test_a_row_with_no_key_has_only_its_sink(qkv, sinks, device, queries):
    mask = torch.arange(2, device=device).view(2, 1, 1, 1) > 0
    out, lse = check_op("attention", *qkv(queries, heads=16), mask, sinks=sinks, return_lse=True)
    assert not out[0].any()
    torch.testing.assert_close(lse[0], sinks.float()[:, None].expand(16, queries))
    check_gradients("attention", *qkv(queries, 0, heads=16), sinks=sinks, return_lse=True)


@pytest.mark.parametrize("queries", [2, 150])
def test_extreme_sinks(qkv, device, queries):
    """They are in fp32 and strided here. One of minus infinity is no sink."""
    sinks = torch.tensor([-math.inf, 200, -3e38, math.nan], device=device).repeat_interleave(2)[::2]
    inputs = qkv(queries)
    check_op("attention", *inputs, sinks=sinks)


def test_halves_of_the_keys_merge_by_their_log_sum_exps(qkv):
    q, k, v = qkv()
    parts = [fusedops.attention(q, k[:, :, at], v[:, :, at], return_lse=True) for at in (slice(90), slice(90, None))]
    outs, sums = map(torch.stack, zip(*parts, strict=True))
    merged = (outs * sums.softmax(0)[..., None]).sum(0).to(q.dtype)
    assert_accurate(merged, reference.attention(q, k, v), reference.attention(*widen((q, k, v))))


def test_dropout_leaves_the_log_sum_exp_alone(qkv, sinks):
    inputs = qkv(heads=16)
    out, lse = fusedops.attention(*inputs, sinks=sinks, dropout_p=1.0, return_lse=True)
    assert not out.any()
    torch.testing.assert_close(lse, fusedops.attention(*inputs, sinks=sinks, return_lse=True)[1])


def test_bad_sinks(qkv, sinks):
    with pytest.raises(ValueError, match=r"sinks has shape \[16\], but must have \[4\]"):
        fusedops.attention(*qkv(), sinks=sinks)
    with pytest.raises(ValueError, match="sinks is int64"):
        fusedops.attention(*qkv(), sinks=sinks[:4].long())


@pytest.mark.gpu
def test_the_log_sum_exp_of_one_key_is_its_score_rounded_once():
    need_attention("cuda", torch.float32)
    for _ in range(40):
        q, k, v = torch.randn(3, 1, 1, 2, 64, device="cuda")
        check_op("attention", q[:, :, :1], k, v, window_left=0, return_lse=True)

import math
from functools import partial

import pytest
import torch

import fusedops
from tests.accuracy import check_op
from tests.tensors import LAYOUTS, random

check = partial(check_op, "attention")


@pytest.mark.parametrize("dim", [8, 32, 40, 64, 80, 96, 128, 136, 192, 200, 256])
def test_head_sizes(qkv, dim):
    check(*qkv(dim=dim))
    check(*qkv(300, 300, dim), causal=True)


def test_every_multiple_of_eight_is_a_head_size(device):
    for dim in range(8, 257, 8):
        check(*(random(1, 2, 70, dim, device=device, dtype=torch.float16) for _ in "qkv"))


@pytest.mark.parametrize("dim", [64, 128])
def test_lengths_either_side_of_every_tile(qkv, dim):
    for length in [1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257, 383, 385]:
        check(*qkv(length, length, dim, batch=1), causal=True)
        check(*qkv(length, 77, dim, batch=1))
        check(*qkv(5, length, dim, batch=1))


@pytest.mark.parametrize("length", [197, 224, 257, 288, 289, 448])
def test_lengths_that_share_out_the_tiles_of_keys(qkv, device, length):
    check(*qkv(length, length, 128, batch=1))
    check(*qkv(length, length, 64, batch=40 if device == "cuda" else 1))  # enough for the taller tile


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 6), (6, 2), (6, 1)])
def test_grouped_heads(qkv, heads, kv_heads):
    check(*qkv(heads=heads, kv_heads=kv_heads))


@pytest.mark.parametrize(("queries", "keys"), [(113, 203), (203, 113), (1, 500), (500, 1), (700, 700)])
def test_causal_and_windows_are_anchored_at_the_last_key(qkv, queries, keys):
    inputs = qkv(queries, keys)
    check(*inputs, causal=True)
    check(*inputs, causal=True, window_left=40, window_right=9)
    for left, right in [(0, 0), (1, -1), (-1, 3), (130, 70), (2**40, 2**40)]:
        check(*inputs, window_left=left, window_right=right)


def test_a_window_is_exact_to_the_key(qkv, device):
    q, k, v = qkv(256, 256, 256, batch=1, heads=1, kv_heads=1)
    v = torch.eye(256, device=device).to(v).expand_as(v)
    weights = fusedops.attention(q, k, v, scale=0.01, window_left=65, window_right=2)[0, 0]
    assert torch.equal(weights != 0, torch.ones_like(weights, dtype=torch.bool).triu(-65).tril(2))


@pytest.mark.parametrize("scale", [1.0, 0.01, 0.0, -0.2])
def test_any_scale(qkv, scale):
    check(*qkv(), scale=scale, causal=True)


@pytest.mark.parametrize("softcap", [1.0, 50.0])
def test_softcap(qkv, softcap):
    check(*qkv(), softcap=softcap, scale=0.5, causal=True)


def boolean_masks(device, length):
    at = torch.arange(length, device=device)
    real = torch.tensor([length // 5, length], device=device).view(2, 1, 1, 1)
    document = at // 150
    return {
        "right padding": at < real,
        "left padding": at >= length - real,
        "a wholly padded sample": at < real - length // 5,
        "holes": torch.rand(2, 1, 1, length, device=device) > 0.5,
        "packed documents": document[:, None] == document,
        "a mask for each head": torch.rand(4, length, length, device=device) > 0.9,
        "whole rows": torch.rand(2, 1, length, 1, device=device) > 0.5,
        "transposed": (at[:, None] <= at).T,
        "expanded": (at < real).expand(2, 4, length, length),
        "one key far away": (at[:, None] == at) | (at == 3),
        "nothing hidden": torch.tensor(True, device=device),
    }


@pytest.mark.slow_unless("fp32")
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("name", boolean_masks("cpu", 1))
def test_boolean_masks(qkv, device, name, dim):
    for length in (521, 640):
        inputs, mask = qkv(length, length, dim), boolean_masks(device, length)[name]
        check(*inputs, mask)
        check(*inputs, mask, causal=True)


@pytest.mark.parametrize(("length", "dim"), [(30, 24), (61, 64), (27, 200), (77, 24), (93, 64)])
def test_short_sequences(qkv, device, dtype, length, dim):
    inputs = qkv(length, length, dim)
    for mask in boolean_masks(device, length).values():
        check(*inputs, mask, window_left=20)
    check(*inputs, bias=random(4, length, length, device=device, dtype=dtype), causal=True, softcap=5.0)


def test_a_mask_that_hides_long_runs_of_keys(qkv, device):
    at = torch.arange(9000, device=device)
    check(*qkv(70, 9000, batch=1), (at < 100) | (at > 8990))


def test_hidden_tiles_are_never_read(qkv, device):
    q, k, v = qkv(100, 512)
    mask = torch.arange(512, device=device) < 128
    expected = check(q, k, v, mask)
    k[:, :, 128:] = v[:, :, 128:] = math.nan
    assert torch.equal(fusedops.attention(q, k, v, mask), expected)


@pytest.mark.parametrize("keys", [203, 204])
@pytest.mark.parametrize("shape", ["2 4 q k", "1 4 q k", "2 1 1 k", "4 1 k", "q k", "q 1"])
def test_additive_masks_broadcast(qkv, device, dtype, shape, keys):
    sizes = [{"q": 113, "k": keys}.get(size) or int(size) for size in shape.split()]
    inputs, added = qkv(keys=keys), random(*sizes, device=device, dtype=dtype)
    assert torch.equal(check(*inputs, added), check(*inputs, bias=added))


def test_a_bias_with_every_kind_of_mask(qkv, device, dtype):
    inputs, bias = qkv(), random(1, 4, 203, 113, device=device, dtype=torch.float32).mT
    check(*inputs, random(2, 1, 1, 203, device=device, dtype=dtype), bias=bias)
    check(*inputs, torch.rand(2, 1, 113, 203, device=device) > 0.5, bias=bias, causal=True, softcap=5.0)


def test_a_row_with_no_key_gives_zeros(qkv, device, dtype):
    q, k, v = qkv()
    hidden = torch.zeros(113, 203, device=device, dtype=dtype)
    hidden[7] = -math.inf
    assert not check(q, k, v, hidden)[:, :, 7].any()
    assert not check(q, k, v, hidden == 0)[:, :, 7].any()
    assert not check(q, k[:, :, :0], v[:, :, :0]).any()


def test_a_row_under_the_lowest_finite_fill_gives_the_mean_of_v(qkv, device):
    q, k, v = qkv(kv_heads=4)
    hidden = torch.zeros(113, 203, device=device)
    hidden[7] = hidden[:, 100:] = torch.finfo(torch.float32).min
    row = check(q, k, v, hidden)[:, :, 7]
    torch.testing.assert_close(row, v.float().mean(2).to(v.dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(qkv, layout):
    out = check(*map(LAYOUTS[layout], qkv()), causal=True)
    assert out.transpose(1, 2).is_contiguous()


def test_keys_that_repeat_through_a_stride_of_zero(qkv):
    q, k, v = qkv()
    check(q[:, :, :1].expand_as(q), k[:, :1].expand_as(k), v[:, :, :1].expand_as(v))


@pytest.mark.parametrize("size", [200.0, 30000.0])
def test_huge_scores_stay_finite(qkv, size):
    q, k, v = qkv()
    q, k = (x.sign() * size for x in (q, k))
    out = fusedops.attention(q, k, v)
    assert out.isfinite().all()
    scores = q.double() @ k.double().repeat_interleave(2, 1).mT
    best, second = scores.topk(2).values.unbind(-1)
    chosen = v.repeat_interleave(2, 1).gather(2, scores.argmax(-1, keepdim=True).expand_as(out))
    torch.testing.assert_close(out[best > second], chosen[best > second])


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("which", [0, 1, 2], ids=list("qkv"))
def test_nan_and_infinity_come_out_as_in_pytorch(qkv, which, value):
    inputs = qkv()
    inputs[which][1, 1, 70, 5] = value
    check(*inputs, scale=0.05)


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}])
def test_no_rows(qkv, sizes):
    q, k, v = qkv(**sizes)
    assert fusedops.attention(q, k, v, torch.ones(203, dtype=torch.bool, device=q.device)).shape == q.shape


def test_more_than_65535_samples(qkv):
    check(*qkv(2, 3, 8, batch=66000, heads=1, kv_heads=1))


@pytest.mark.parametrize("dim", [64, 128])
def test_more_tiles_than_sms(qkv, device, dim):
    batch = 24 if device == "cuda" else 1
    inputs = qkv(600, 600, dim, batch=batch, heads=8)
    mask = torch.arange(600, device=device) < torch.randint(600, (batch, 1, 1, 1), device=device)
    bias = random(8, 600, 600, device=device, dtype=inputs[0].dtype)
    for options in ({}, {"causal": True}, {"mask": mask}, {"bias": bias}, {"mask": mask, "bias": bias.mT}):
        assert torch.equal(check(*inputs, **options), fusedops.attention(*inputs, **options))

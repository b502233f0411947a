import math
from functools import partial

import pytest
import torch

import fusedops
from fusedops import _native
from tests.accuracy import check_gradients, gradients
from tests.ops.test_attention import boolean_masks
from tests.tensors import LAYOUTS, random

check = partial(check_gradients, "attention")
check_varlen = partial(check_gradients, "attention_varlen")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dim", [8, 40, 64, 96, 128, 160, 256])
def test_head_sizes(qkv, dim):
    check(*qkv(dim=dim))
    check(*qkv(300, 300, dim, batch=1), causal=True)


@pytest.mark.parametrize("dim", [64, 128])
def test_lengths_either_side_of_every_tile(qkv, dim):
    for length in [2, 15, 17, 63, 64, 65, 127, 128, 129, 255, 257, 385]:
        batch = 1 + 64 // length  # the largest of only a few errors would be a matter of luck
        check(*qkv(length, length, dim, batch), causal=True)
        check(*qkv(length - 1, 77, dim, batch))
        check(*qkv(5, length, dim, batch))


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 6), (6, 1)])
def test_grouped_heads(qkv, heads, kv_heads):
    check(*qkv(heads=heads, kv_heads=kv_heads), causal=True)


@pytest.mark.slow_unless("fp32")
def test_more_work_than_sms(qkv):
    check(*qkv(130, 260, batch=12, heads=8, kv_heads=4))
    check(*qkv(260, 260, 128, batch=12, heads=4, kv_heads=4), causal=True)


@pytest.mark.parametrize(("queries", "keys"), [(113, 203), (403, 113), (500, 500)])
def test_causal_and_windows(qkv, queries, keys):
    inputs = qkv(queries, keys, batch=1)
    check(*inputs, causal=True)
    for left, right in [(1, 0), (40, -1), (-1, 3), (130, 70)]:
        check(*inputs, window_left=left, window_right=right)


@pytest.mark.parametrize("options", [{"scale": -0.2}, {"softcap": 2.0, "scale": 0.5}], ids=str)
def test_scale_and_softcap(qkv, options):
    check(*qkv(), causal=True, **options)


@pytest.mark.slow_unless("fp32")
@pytest.mark.parametrize("dim", [64, 128])
def test_boolean_masks(qkv, device, dim):
    inputs = qkv(420, 420, dim)
    by_head = torch.rand(4, 420, 1, device=device) > 0.5
    for mask in [*boolean_masks(device, 420).values(), by_head]:
        check(*inputs, mask)


@pytest.mark.parametrize("length", [30, 61])
def test_short_sequences(qkv, device, length):
    check(*qkv(length, length, batch=8), torch.rand(8, 1, 1, length, device=device) > 0.3)


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "lengths"), [(24, (20, 300)), (104, (300, 20))])
def test_one_length_builds_the_kernels_for_all(dim, lengths):
    """No other test has these head sizes with a softcap."""
    builds = []
    for length in lengths:
        check(*(random(8, 2, length, dim, device="cuda", dtype=torch.float16) for _ in "qkv"), softcap=5.0)
        builds.append(_native.cache_state().compiles + _native.cache_state().hits)
    assert builds[0] == builds[1]


@pytest.mark.parametrize("shape", [(2, 4, 113, 203), (4, 113, 203), (2, 1, 1, 203)])
def test_the_gradient_of_a_bias(qkv, device, dtype, shape):
    check(*qkv(), bias=random(*shape, device=device, dtype=dtype), causal=True)


def test_two_biases_follow_the_softcap(qkv, device, dtype):
    mask, bias = (random(*shape, device=device, dtype=dtype) for shape in [(113, 203), (2, 4, 1, 203)])
    check(*qkv(), mask, bias=bias, softcap=2.0)


@pytest.mark.parametrize("fill", [-math.inf, -3e38])
def test_a_row_that_an_additive_mask_hides_whole(qkv, device, fill):
    """A finite fill leaves uniform weights, which one number for the log-sum-exp could not tell."""
    mask = torch.zeros(113, 203, device=device).masked_fill(torch.rand(113, 203, device=device) > 0.5, fill)
    mask[7:90] = fill
    check(*qkv(), mask)


def test_keys_that_overhang_get_no_weight_when_every_score_is_low(qkv):
    q, k, v = qkv(70, 70)
    q[..., 0], k[..., 0] = 30, -30
    assert all(x.isfinite().all() for x in gradients(fusedops.attention, q, k, v)[1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(qkv, layout):
    q, k, v = (x.requires_grad_() for x in qkv())
    outer = LAYOUTS[layout](torch.randn_like(q))
    expected = torch.autograd.grad(fusedops.attention(q, k, v, causal=True), (k, v), outer.contiguous())
    actual = torch.autograd.grad(fusedops.attention(q, k, v, causal=True), (k, v), outer)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    check(*map(LAYOUTS[layout], (q.detach(), k.detach(), v.detach())))


@pytest.mark.parametrize("sizes", [{"queries": 0}, {"keys": 0}, {"batch": 0}], ids=str)
def test_nothing_to_attend(qkv, sizes):
    assert not any(x.any() for x in gradients(fusedops.attention, *qkv(**sizes))[1])


@pytest.mark.parametrize("dim", [64, 128])
def test_it_is_reproducible_when_asked(qkv, deterministic, dim):
    inputs = qkv(300, 900, dim, batch=1)
    first = check(*inputs)
    for _ in range(3):
        torch.testing.assert_close(gradients(fusedops.attention, *inputs)[1], first, rtol=0, atol=0)


def test_only_the_output_and_the_log_sum_exp_are_saved(qkv):
    q, k, v = (x.requires_grad_() for x in qkv())
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        fusedops.attention(q, k, v, dropout_p=0.5)
    assert sorted(saved) == sorted([1, 2 * q[..., 0].numel(), *(x.numel() for x in (q, q, k, v))])


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_left": 20, "window_right": 5}], ids=str)
def test_uneven_lengths(packed, dim, options):
    check_varlen(*packed([1, 63, 64, 65, 0, 128, 129, 400, 0, 0, 192, 7], dim=dim), **options)


def test_unequal_query_and_key_lengths(packed):
    check_varlen(*packed([5, 200, 0, 30, 130], [300, 17, 40, 0, 130]), causal=True)


def test_many_short_sequences(packed):
    check_varlen(*packed([3, 1, 5, 0] * 20))


@pytest.mark.parametrize("dim", [64, 128])
def test_no_gradient_crosses_sequences_or_reaches_the_spare_rows(packed, dim):
    inputs = packed([50, 20, 140, 9], dim=dim, spare=200)
    expected = gradients(fusedops.attention_varlen, *inputs)[1]
    for tensor in inputs[:3]:
        tensor[50:70] = tensor[219:] = math.nan
    for actual, before in zip(gradients(fusedops.attention_varlen, *inputs)[1], expected, strict=True):
        torch.testing.assert_close(actual[:50], before[:50], rtol=0, atol=0)
        assert actual[70:].isfinite().all() and not actual[219:].any()

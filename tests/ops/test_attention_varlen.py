import math
from functools import partial

import pytest
import torch

import fusedops
from tests import reference
from tests.accuracy import assert_accurate, check_op, widen
from tests.tensors import LAYOUTS, offsets

check = partial(check_op, "attention_varlen")


@pytest.mark.parametrize("dim", [32, 64, 128, 256])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_left": 20, "window_right": 5}])
def test_uneven_lengths(packed, dim, options):
    check(*packed([1, 63, 64, 65, 0, 128, 129, 400, 0, 0, 192, 7], dim=dim), **options)


@pytest.mark.parametrize("dim", [32, 64, 128])
def test_a_long_sequence_among_short_ones(packed, dim):
    inputs = packed([31, 32, 33, 0, 1, 300, *range(2, 20)], dim=dim)
    check(*inputs)
    check(*inputs, causal=True, window_left=40)


def test_unequal_query_and_key_lengths(packed):
    inputs = packed([5, 200, 0, 30, 130], [300, 17, 40, 0, 130])
    check(*inputs)
    check(*inputs, causal=True, softcap=3.0, scale=0.3)


def test_rows_past_the_last_offset_are_zeros(packed):
    inputs = packed([30, 100], spare=300)
    for tensor in inputs[:3]:
        tensor[130:] = math.nan
    assert not check(*inputs)[130:].any()


def test_sequences_never_see_each_other(packed):
    inputs = packed([50, 20, 140, 9])
    expected = check(*inputs)
    for tensor in inputs[:3]:
        tensor[50:70] = math.nan
    out = fusedops.attention_varlen(*inputs)
    assert torch.equal(out[:50], expected[:50]) and torch.equal(out[70:], expected[70:])


@pytest.mark.parametrize("lengths", [[], [0], [0, 0, 0]])
@pytest.mark.parametrize("spare", [0, 3])
def test_nothing_but_empty_sequences(packed, lengths, spare):
    out = check(*packed(lengths, spare=spare))
    assert len(out) == spare and not out.any()


def test_more_than_65535_sequences(packed):
    inputs = packed([3] * 70000, dim=8, heads=1, kv_heads=1)
    samples = [x.view(70000, 1, 3, 8) for x in inputs[:3]]
    out = fusedops.attention_varlen(*inputs).view_as(samples[0])
    assert_accurate(out, reference.attention(*samples), reference.attention(*widen(samples)))
    if inputs[-1] == 3:  # a loose bound takes another kernel, which rounds differently
        assert torch.equal(out, check_op("attention", *samples))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(packed, layout):
    q, k, v, *rest = packed([70, 150])
    rest[:2] = map(LAYOUTS["every other"], rest[:2])
    check(*map(LAYOUTS[layout], (q, k, v)), *rest)


BAD_OFFSETS = {
    "must start at 0": [5, 10, 20],
    "falls from 10 to 5": [0, 10, 5],
    "only 20 tokens": [0, 10, 2**31 - 1],
    "starts at -": [-(2**31), 10, 20],
    "max_seqlen_. is 10": [0, 2, 20],
}


@pytest.mark.parametrize("side", [3, 4], ids=["q", "k"])
@pytest.mark.parametrize("complaint", BAD_OFFSETS)
def test_bad_offsets_raise_on_the_cpu_and_stay_in_bounds_on_a_gpu(packed, device, side, complaint):
    inputs = packed([10, 10])
    good, inputs[side] = inputs[side], torch.tensor(BAD_OFFSETS[complaint], dtype=torch.int32, device=device)
    if device == "cpu":
        with pytest.raises(ValueError, match=complaint):
            fusedops.attention_varlen(*inputs)
    else:
        fusedops.attention_varlen(*inputs)
    inputs[side] = good
    check(*inputs)


@pytest.mark.parametrize("lengths", [(5, 0, 70), (300, 1, 129)])
def test_packed_rows_with_no_key_take_their_samples_empty_row(packed, device, lengths):
    """Each sample's first query sees only earlier keys, of which it has none. One row lies past the last offset."""
    q, k, v = packed([sum(lengths) + 1])[:3]
    starts, empty_rows = offsets(lengths, device), torch.randn(3, k.shape[1], 1, k.shape[2], device=device)
    positions = torch.cat([torch.arange(length, device=device) for length in (*lengths, 1)])
    arguments = (q, k, v, starts, positions, max(lengths), None, 0.0, None, -1, None, None, None, None, 0.0, None)
    expected = torch.ops.fusedops._packed_attention(*arguments)
    for sample in filter(lengths.__getitem__, range(3)):
        expected[starts[sample]] = empty_rows[sample, :, 0].repeat_interleave(q.shape[1] // k.shape[1], 0)
    assert torch.equal(torch.ops.fusedops._packed_attention(*arguments, empty_rows), expected)

"""Spellings from vision models and hand-written ones."""

from functools import partial

import pytest
import torch

from tests.rewrite.harness import check, wide
from tests.tensors import need_attention, random

WINDOWS = 4  # as many as images and heads, so that no shape tells them apart


@pytest.fixture
def make(device):
    need_attention(device, torch.float32)
    return partial(random, device=device, dtype=torch.float32)


def windowed(q, k, v, bias, mask, times=1, split=(WINDOWS, WINDOWS, 4)):
    scores = (q @ k.mT / 4 + bias).view(*split, 9, 9)
    for _ in range(times):
        scores = scores + mask
    return scores.view(-1, 4, 9, 9).softmax(-1) @ v


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("leading", [(1, WINDOWS, 1), (WINDOWS, 1, 1), (WINDOWS, 1), (4,)])
def test_a_mask_for_each_window(make, leading, times):
    q, k, v = make(3, WINDOWS * WINDOWS, 4, 9, 16)
    check(partial(windowed, times=times), q, k, v, make(1, 4, 9, 9), make(*leading, 9, 9), attention=1)


def test_windows_that_cut_through_the_heads(make):
    q, k, v = make(3, WINDOWS * WINDOWS, 4, 9, 16)
    function = partial(windowed, split=(WINDOWS, 8, 2))
    check(function, q, k, v, make(1, 4, 9, 9), make(8, 1, 9, 9), skipped="regrouped in more than one way")


@pytest.mark.parametrize("fill", [-torch.inf, -1e30])
@pytest.mark.parametrize("added", [False, True])
def test_a_safe_softmax_gives_zeros_only_for_a_row_of_minus_infinity(make, added, fill):
    def attend(q, k, v, shown, addend):
        scores = q @ k.mT / 4
        return torch.ops.aten._safe_softmax(scores + addend if added else scores.masked_fill(~shown, fill), -1) @ v

    shown = make(9, 9) > 0
    shown[3] = False
    check(attend, *make(3, 2, 4, 9, 16), shown, torch.where(shown, 0.0, fill), attention=1)


@pytest.mark.parametrize("fills_first", [False, True])
@pytest.mark.parametrize("low", [-1e4, -1e10, torch.finfo(torch.float32).min, -torch.inf])
def test_a_finite_fill_beside_an_additive_mask(make, fills_first, low):
    """The scores are too large to vanish in the fill, and one row is filled whole."""

    def attend(q, k, v, shown, addend):
        scores = q @ k.mT * 20
        scores = (
            scores.masked_fill(~shown, -1e9) + addend if fills_first else (scores + addend).masked_fill(~shown, -1e9)
        )
        return scores.softmax(-1) @ v

    shown, addend = make(2, 1, 9, 9) > 0, make(2, 1, 1, 9) * 0
    shown[:, :, 3] = False
    shown[:, :, 4, :2], shown[:, :, 4, 2:] = True, False
    addend[0, ..., :2] = low
    check(attend, *make(3, 2, 4, 9, 16), shown, addend, attention=1)


@pytest.mark.parametrize("shape", [(), (1,), (4, 1, 1), (2, 4, 9, 1)])
def test_a_tensor_as_the_scale(make, shape):
    def attend(q, k, v, scale):
        return (q @ k.mT * scale).softmax(-1) @ v

    check(attend, *make(3, 2, 4, 9, 16), make(*shape, 1)[..., 0], attention=1)


def rms_in_place(x, gain, square):
    y = wide(x).clone()
    y *= square(y.clone()).mean(-1, keepdim=True).add_(1e-6).rsqrt_()
    return y.to(x.dtype).mul_(gain)


@pytest.mark.parametrize("square", [torch.Tensor.square_, lambda x: x.pow_(2)])
def test_an_rms_norm_written_in_place(make, square):
    check(partial(rms_in_place, square=square), make(5, 32).bfloat16(), make(32).bfloat16(), norm=1)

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


def rms_in_place(x, gain, square):
    y = wide(x).clone()
    y *= square(y.clone()).mean(-1, keepdim=True).add_(1e-6).rsqrt_()
    return y.to(x.dtype).mul_(gain)


@pytest.mark.parametrize("square", [torch.Tensor.square_, lambda x: x.pow_(2)])
def test_an_rms_norm_written_in_place(make, square):
    check(partial(rms_in_place, square=square), make(5, 32).bfloat16(), make(32).bfloat16(), norm=1)

"""The ops in which torch.nn hides a whole layer, written out so that the patterns can see their parts."""

import math
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusedops.internals.graphs import ENCODER_LAYER


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_gain: Tensor,
    first_shift: Tensor,
    second_gain: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """As in that op, a mask hides a key unless it is 0, a row with no key is NaN, and a GPU's GELU is the tanh form."""

    def attend(h: Tensor) -> Tensor:
        q, k, v = (y.unflatten(-1, (heads, -1)).transpose(1, 2) for y in F.linear(h, qkv_weight, qkv_bias).chunk(3, -1))
        scores = q @ k.mT / math.sqrt(width // heads)
        if mask is not None:
            hides_padding = mask_type == 1
            scores = scores.masked_fill((mask[:, None, None] if hides_padding else mask).bool(), -math.inf)
        return F.linear((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), out_weight, out_bias)

    def feed_forward(h: Tensor) -> Tensor:
        h = F.linear(h, up_weight, up_bias)
        h = F.gelu(h, approximate="tanh" if h.is_cuda else "none") if use_gelu else F.relu(h)
        return F.linear(h, down_weight, down_bias)

    for branch, gain, shift in ((attend, first_gain, first_shift), (feed_forward, second_gain, second_shift)):
        if norm_first:
            x = branch(F.layer_norm(x, [width], gain, shift, eps)) + x
        else:
            x = F.layer_norm(branch(x) + x, [width], gain, shift, eps)
    return x


SPELLED_OUT: dict[Any, Callable[..., Tensor]] = {ENCODER_LAYER: encoder_layer}

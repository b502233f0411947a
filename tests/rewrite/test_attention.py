import math
from functools import partial

import pytest
import torch
from torch import einsum
from torch.nn.functional import dropout, embedding
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fusedops.ops.attention.calls import AttentionCall
from tests.rewrite.harness import check, wide
from tests.tensors import need_attention, random

SIZE = 16  # of every axis
LOWEST = torch.finfo(torch.float32).min


@pytest.fixture
def inputs(device):
    """The mask has holes, and rows with no key at all."""
    need_attention(device, torch.float32)
    mask = torch.rand(SIZE, 1, SIZE, SIZE, device=device) > 0.4
    mask[1] = mask[2, :, 5] = False
    return *(random(*[SIZE] * 4, device=device, dtype=torch.float32) for _ in "qkv"), mask


def additive(mask, like, fill):
    return torch.where(mask, torch.tensor(0.0, dtype=like.dtype, device=like.device), fill)


def attend(scores, v):
    return dropout(torch.softmax(wide(scores), -1).to(v.dtype), 0.1, training=False) @ v


def flat(x):
    return x.flatten(0, 1)


def repeat(x):
    batch, heads, *rest = x[:, :4].shape
    return x[:, :4, None].expand(batch, heads, 4, *rest).reshape(batch, heads * 4, *rest)


SPELLINGS = {
    "plain": lambda q, k, v, m: sdpa(q, k, v),
    "boolean mask": lambda q, k, v, m: sdpa(q, k, v, m, scale=0.1),
    "mask over whole rows": lambda q, k, v, m: attend((q @ k.mT * 0.2).masked_fill(m[..., :1], -math.inf), v),
    "-inf mask": lambda q, k, v, m: sdpa(q, k, v, additive(m, q, -math.inf)),
    "bias": lambda q, k, v, m: sdpa(q, k, v, k[0]),
    "causal from the first key": lambda q, k, v, m: sdpa(q[:, :, :5], k, v, is_causal=True),
    "another head size for v": lambda q, k, v, m: sdpa(q, k, v[..., :8], m),
    "an odd head size": lambda q, k, v, m: attend((q[..., :5] @ k[..., :5].mT).masked_fill(~m, -torch.inf), v[..., :3]),
    "grouped": lambda q, k, v, m: sdpa(q, k[:, :2], v[:, :2], enable_gqa=True),
    "three axes": lambda q, k, v, m: sdpa(q[0], k[0], v[0], m[:, 0]),
    "unscaled": lambda q, k, v, m: attend(q @ k.mT, v),
    "divided": lambda q, k, v, m: attend(q @ k.transpose(-1, -2) / math.sqrt(7), v),
    "q scaled first": lambda q, k, v, m: attend((q * 0.25) @ k.transpose(2, 3), v),
    "k not transposed": lambda q, k, v, m: attend(q @ k * 0.2, v),
    "softcap": lambda q, k, v, m: attend(torch.tanh(q @ k.mT * 0.3 / 2) * 2, v),
    "two biases": lambda q, k, v, m: attend(v[0] + (q @ k.mT * 0.2 + k[:, :1, :1]), v),
    "-inf fill gives NaN rows": lambda q, k, v, m: attend((q @ k.mT * 0.2).masked_fill(~m, -math.inf), v),
    "-inf added gives NaN rows": lambda q, k, v, m: attend(q @ k.mT * 0.2 + additive(m, q, -math.inf) + v[0], v),
    "two axes": lambda q, k, v, m: attend((q[0, 0] @ k[0, 0].T / 4).masked_fill(m[0, 0], -math.inf), v[0, 0]),
    "einsum": lambda q, k, v, m: einsum("bhij,bhjd->bhid", (einsum("bhid,bhjd->bhij", q, k) / 4).softmax(-1), v),
    "einsum, tokens first": lambda q, k, v, m: einsum(
        "bkhd,bhqk->bqhd", v, (einsum("bkhd, bqhd -> bhqk", k, q * 0.2) + v[0]).softmax(-1)
    ),
    "einsum with dots": lambda q, k, v, m: attend(einsum("...id,...jd->...ij", q, k) * 0.2, v),
    "einsum, one K and V": lambda q, k, v, m: einsum(
        "bhij,bjd->bhid", (einsum("bhid,bjd->bhij", q, k[0]) / 4).softmax(-1), v[0]
    ),
    "baddbmm": lambda q, k, v, m: attend(torch.baddbmm(v[1], q[0], k[0].mT, alpha=0.2), v[0]),
    "baddbmm that drops its bias": lambda q, k, v, m: attend(v[1].baddbmm(q[0], k[0].mT, beta=0, alpha=0.2), v[0]),
    "heads in the batch": lambda q, k, v, m: attend(
        (torch.baddbmm(flat(v), flat(q), flat(k).mT, alpha=0.2).view(q.shape) + k[:, :1]).flatten(0, 1), flat(v)
    ),
    "a bias taken away": lambda q, k, v, m: attend(q @ k.mT * 0.2 - v[0], v),
    "the maximum taken away": lambda q, k, v, m: ((s := q @ k.mT / 4) - s.amax(-1, True).detach()).softmax(-1) @ v,
    "scaled after a bias": lambda q, k, v, m: attend((q @ k.mT + v) * 0.2, v),
    "bmm": lambda q, k, v, m: torch.bmm((torch.bmm(q[0], k[0].mT) * 0.2 + v[1]).softmax(2), v[0]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(inputs, device, dtype, name):
    need_attention(device, dtype)
    graph = check(SPELLINGS[name], *(x.to(dtype) for x in inputs[:3]), inputs[3], attention=1)
    assert not any(graph.calls(op) for op in ("scaled_dot_product_attention", "softmax", "matmul", "bmm"))


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, m: sdpa(q, k, v, additive(m, q, LOWEST)),
        lambda q, k, v, m: attend(q @ k.mT * 0.2 + additive(m, q, LOWEST), v),
        lambda q, k, v, m: attend(q @ k.mT * 0.2 + (1 - m.to(q.dtype)) * LOWEST, v),
        lambda q, k, v, m: attend(q @ k.mT * 0.2 + additive(m, q, LOWEST) + v[0], v),
        lambda q, k, v, m: attend((q @ k.mT * 0.2).masked_fill(m == 0, -1e9), v),
        lambda q, k, v, m: attend((q @ k.mT + additive(m, q, LOWEST)) / 4, v),
        lambda q, k, v, m: attend((q @ k.mT * 0.2 + v[0]).masked_fill(~m, LOWEST), v),
        lambda q, k, v, m: attend((q @ k.mT * 0.2).masked_fill(m.mT, -math.inf).masked_fill(~m, LOWEST), v),
        lambda q, k, v, m: sdpa(q, k, v, torch.where(m, embedding(m[0].long(), v[0, 0])[..., 0], LOWEST)),
        lambda q, k, v, m: attend((q @ k.mT * 0.2).masked_fill(~m, -1e9).masked_fill(m.mT, -1e9), v),
        lambda q, k, v, m: attend(torch.where(m, q @ repeat(k).mT * 0.2, LOWEST), repeat(v)),
    ],
)
def test_a_finite_fill_gives_the_mean_of_v(inputs, function):
    check(function, *inputs, attention=1)


def test_a_copy_of_an_additive_mask_is_read_as_the_mask(inputs):
    backend = check(lambda q, k, v, m: sdpa(q, k, v, additive(m, q, LOWEST).clone()), *inputs, attention=1)
    assert backend.calls("_attention_plan") and backend.calls("_flash_attention")[0].args[9] is None


def made_after_expanding(mask, like):
    """As transformers 4 makes an encoder's mask."""
    inverted = torch.tensor(1.0, dtype=like.dtype) - mask.expand(-1, 1, SIZE, SIZE).to(like.dtype)
    return inverted.masked_fill(inverted.to(torch.bool), LOWEST)


def written_after_expanding(mask, like):
    dense = mask.expand(-1, 1, SIZE, SIZE).to(like.dtype)
    dense[:, :, 3] = 1
    return (1 - dense) * -1e4


@pytest.mark.parametrize(
    ("make_bias", "queries"),
    [
        (made_after_expanding, 1),
        (lambda m, like: (1 - m.expand(-1, SIZE, SIZE, -1).to(like.dtype)) * -1e4, 1),
        (lambda m, like: m.expand(-1, 1, SIZE, -1).to(like.dtype) + like[:, :1], SIZE),
        (lambda m, like: m.expand(-1, 1, SIZE, -1).to(like.dtype).cumsum(2), SIZE),
        (written_after_expanding, SIZE),
    ],
)
def test_a_bias_is_computed_without_the_axes_that_only_repeat(inputs, make_bias, queries):
    backend = check(lambda q, k, v, m: sdpa(q, k, v, make_bias(m[:, :, :1], q)), *inputs, attention=1)
    bias = AttentionCall.of(backend.calls("_flash_attention")[0]).bias
    assert bias.meta["val"].shape == (SIZE, 1, queries, SIZE)


def test_a_learned_scale_for_each_head_goes_to_q(inputs):
    check(lambda q, k, v, m: attend(q @ k.mT * v[0, :, :1, :1] / v.std(), v), *inputs, attention=1)


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="this torch refuses a mask beside is_causal")
@pytest.mark.parametrize("device", ["cpu"])
def test_a_finite_fill_beside_is_causal_never_shows_later_keys(inputs):
    check(lambda q, k, v, m: sdpa(q, k, v, additive(m, q, LOWEST), is_causal=True), *inputs, attention=1)


@pytest.mark.parametrize("length", [SIZE, 150])
def test_the_lowest_fp16_fill_gives_the_mean_of_v(device, length):
    q, k, v = (random(3, 4, length, 64, device=device, dtype=torch.float16) for _ in "qkv")
    mask = torch.rand(3, 1, length, length, device=device) > 0.4
    mask[1] = mask[2, :, 5] = False

    def function(q, k, v, mask):
        return attend(q @ k.mT * 0.2 + additive(mask, q, torch.finfo(q.dtype).min), v)

    check(function, q, k, v, mask, attention=1)


@pytest.mark.parametrize(
    ("kv_heads", "function"),
    [
        (4, lambda q, k, v, m: sdpa(q, repeat(k), repeat(v))),
        (8, lambda q, k, v, m: sdpa(q, k[:, :8].repeat_interleave(2, 1), v[:, :8].repeat_interleave(2, dim=1))),
        (16, lambda q, k, v, m: sdpa(q, repeat(k), v)),
        (16, lambda q, k, v, m: sdpa(q, *(x[:, None, :4].expand(-1, 4, -1, -1, -1).flatten(1, 2) for x in (k, v)))),
    ],
)
def test_repeated_heads_are_not_copied(inputs, kv_heads, function):
    [call] = check(function, *inputs, attention=1).calls("_flash_attention")
    assert call.args[1].meta["val"].shape[1] == kv_heads


def ones(q, k):
    return torch.ones(len(q), len(k), dtype=torch.bool, device=k.device)


BANDS = [
    (None, None, lambda q, k: (q >= 0).expand(-1, len(k))),
    (None, 0, lambda q, k: k <= q),
    (None, -1, lambda q, k: q > k),
    (None, 3, lambda q, k: k <= q + 3),
    (0, None, lambda q, k: ~(k < q)),
    (-3, 0, lambda q, k: (k > q - 4) & (k <= q)),
    (-2, 2, lambda q, k: (q - k).abs() <= 2),
    (-1, 1, lambda q, k: ~((k - q >= 2) | (k - q < -1))),
    (None, 1, lambda q, k: ones(q, k).tril(1)),
    (None, 1, lambda q, k: ~ones(q, k).triu(2)[None, None]),
]
NOT_BANDS = [
    lambda q, k: k == q,
    lambda q, k: k + q <= 12,
    lambda q, k: (q >= 1).expand(-1, len(k)),
    lambda q, k: (q - k).abs() >= 2,
    lambda q, k: (k <= q) | (k == 9),
    lambda q, k: k * 2 <= q,
    lambda q, k: (k <= q).T,
    lambda q, k: (k <= q)[:, None],
    lambda q, k: k <= q[:, None],
    lambda q, k: ones(q, k).tril().flip(0),
]


def masked_by(predicate, q, k, v, _):
    at = torch.arange(k.shape[2], device=k.device)
    return sdpa(q, k, v, predicate(at[:, None], at))


@pytest.mark.parametrize(("lowest", "highest", "predicate"), BANDS)
def test_a_band_becomes_arithmetic(inputs, lowest, highest, predicate):
    [call] = check(partial(masked_by, predicate), *inputs, attention=1).calls("_flash_attention")
    assert call.args[5:8] == (lowest, highest, None)


@pytest.mark.parametrize("predicate", NOT_BANDS)
def test_any_other_mask_is_planned(inputs, predicate):
    assert check(partial(masked_by, predicate), *inputs, attention=1).calls("_attention_plan")


def test_a_mask_written_after_it_was_made(inputs):
    def predicate(q, k):
        mask = ones(q, k).tril()
        mask[:, 9] = True
        return mask

    check(partial(masked_by, predicate), *inputs, attention=1)


def test_layers_share_a_plan_until_the_mask_changes(inputs):
    def layers(q, k, v, mask):
        return sdpa(sdpa(sdpa(q, k, v, mask[0, 0]), k, v, mask), k, v, mask)

    def changing(q, k, v, mask):
        q = sdpa(q, k, v, mask)
        mask[0] = True
        return sdpa(q, k, v, mask)

    assert len(check(layers, *inputs, attention=3).calls("_attention_plan")) == 2
    assert len(check(changing, *inputs, attention=2).calls("_attention_plan")) == 2


def v_changed_on_the_way(q, k, v, m):
    weights = (q @ k.mT).softmax(-1)
    k.zero_()
    return weights @ v


@pytest.mark.parametrize(
    ("reason", "function"),
    [
        ("not over the keys", lambda q, k, v, m: (q @ k.mT).softmax(-2) @ v),
        ("drop output_attentions", lambda q, k, v, m: (p := (q @ k.mT).softmax(-1), p @ v)),
        ("read elsewhere", lambda q, k, v, m: (s := q @ k.mT, attend(s, v))),
        ("other than a constant", lambda q, k, v, m: attend(q @ k.mT * v, v)),
        ("scaled after a mask", lambda q, k, v, m: attend((q @ k.mT + v) * 2, v)),
        ("capped after a mask", lambda q, k, v, m: attend((q @ k.mT + v).tanh(), v)),
        ("read elsewhere", lambda q, k, v, m: ((s := q @ k.mT) - s.amax(-2, True)).softmax(-1) @ v),
        ("constant is added", lambda q, k, v, m: attend(q @ k.mT + 3, v)),
        ("scales the bias", lambda q, k, v, m: attend(torch.baddbmm(v[0], q[0], k[0].mT, beta=2), v[0])),
        ("regrouped", lambda q, k, v, m: attend((q @ k.mT).view(4, 64, SIZE, SIZE), v.view(4, 64, SIZE, SIZE))),
        ("fills with -5", lambda q, k, v, m: attend((q @ k.mT).masked_fill(m, -5.0), v)),
        ("beside another mask", lambda q, k, v, m: attend((q @ k.mT).masked_fill(m, -1e9).masked_fill(m.mT, -2e9), v)),
        ("fills with -65504", lambda q, k, v, m: attend((q @ k.mT).masked_fill(m, -65504.0), v)),
        ("narrowed after a mask", lambda q, k, v, m: (q @ k.mT).masked_fill(~m, -1e9).half().softmax(-1).to(v) @ v),
        ("no keys", lambda q, k, v, m: attend((q @ k[:, :, :0].mT).masked_fill(m[..., :0], -1e9), v[:, :, :0])),
        ("larger than its scores", lambda q, k, v, m: attend(q[:1] @ k[:1].mT + v, v)),
        ("broadcast", lambda q, k, v, m: attend(q[0] @ k[0, :1].mT, v[0, :1])),
        ("head size is 528", lambda q, k, v, m: sdpa(*(x.repeat(1, 1, 1, 33) for x in (q, k, v)))),
        ("wider type", lambda q, k, v, m: attend(q @ k.mT, v.half())),
        ("changed in place", v_changed_on_the_way),
        ("dropout twice", lambda q, k, v, m: dropout(dropout((q @ k.mT).softmax(-1), 0.5), 0.5) @ (v * 0)),
    ],
)
def test_near_misses(inputs, reason, function):
    check(function, *inputs, skipped=reason)


def written_through_a_reshape(q, k, v, m):
    y = attend(q @ k.mT, v)
    merged = y.transpose(1, 2).reshape(SIZE, SIZE, -1)
    merged[0] = 0
    return y + 1, merged


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, m: attend(q @ k.mT, v).view(-1, SIZE),
        lambda q, k, v, m: attend(q @ k.mT, v).as_strided((50,), (7,)) + 1,
        lambda q, k, v, m: attend(q @ k.mT, v).sin(),
        written_through_a_reshape,
    ],
)
def test_code_that_relies_on_the_old_strides(inputs, function):
    check(function, *inputs, attention=1)


def test_merging_the_heads_costs_no_copy(inputs):
    graph = check(lambda q, k, v, m: attend(q @ k.mT, v).transpose(1, 2).reshape(SIZE, SIZE, -1), *inputs, attention=1)
    assert not graph.calls("contiguous")

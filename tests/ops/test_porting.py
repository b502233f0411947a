"""Runs each row of the manual's porting table, as written there, beside what the other library's call computes."""

import itertools
import math
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fusedops
from tests.accuracy import assert_accurate, gradients, widen
from tests.tensors import need_attention, offsets, random

MANUAL = (Path(__file__).parents[2] / "docs/ops.md").read_text(encoding="utf-8")
ROWS = dict(re.findall(r"^\| (.+?) \| `(.+?)` \|", MANUAL.partition("## Coming from other libraries")[2], re.MULTILINE))
LENGTHS = [(37, 37), (19, 53), (53, 19)]
BANDS = [(False, -1, -1), (True, -1, -1), (False, 5, 3), (True, 5, -1)]


def row(words):
    """Marks the test of the one row whose first cell has these words."""
    [theirs] = (cell for cell in ROWS if words in cell)
    return pytest.mark.parametrize("ours", [ROWS[theirs]], ids=["row"])


@pytest.fixture
def make(device, dtype):
    return partial(random, device=device, dtype=dtype)


@pytest.fixture
def check(ours, device):
    def run(theirs, **names):
        plain, exact = theirs(**names), theirs(**widen(names))
        actual = eval(ours, vars(fusedops) | {"arange": partial(torch.arange, device=device)} | names)
        assert_accurate(actual, plain, exact)
        return actual

    return run


def attend(q, k, v, scale=None, causal=False, window=(-1, -1), slopes=None, from_first_key=False):
    """flash-attn's definition, on `[..., tokens, heads, dim]`. Its first version anchored causal at the first key."""
    k, v = (x.repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = torch.einsum("...ihd,...jhd->...hij", q, k) * (scale or q.shape[-1] ** -0.5)
    i, j = (torch.arange(size, device=q.device) for size in scores.shape[-2:])
    own = i[:, None] + (0 if from_first_key else len(j) - len(i))
    if slopes is not None:
        scores = scores - slopes[..., None, None] * (own - j).abs()
    left, right = (math.inf if side < 0 else side for side in window)
    hidden = (j < own - left) | (j > own + (0 if causal else right))
    weights = scores.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0)
    return torch.einsum("...hij,...jhd->...ihd", weights.to(v.dtype), v)


def attend_each(q, k, v, cu_q, cu_k, **options):
    parts = (x.tensor_split(at[1:-1].tolist()) for x, at in ((q, cu_q), (k, cu_k), (v, cu_k)))
    return torch.cat([attend(*sequence, **options) for sequence in zip(*parts, strict=True)])


@pytest.fixture
def sequences(make, device, dtype):
    need_attention(device, dtype)

    def pack(lengths):
        queries, keys = zip(*lengths, strict=True)
        tensors = {"q": make(sum(queries), 4, 32), "k": make(sum(keys), 2, 32), "v": make(sum(keys), 2, 32)}
        bounds = {"max_q": max(queries), "max_k": max(keys)}
        return tensors | bounds | {"cu_q": offsets(queries, device), "cu_k": offsets(keys, device)}

    return pack


def rotate(x, cos, sin, interleaved):
    """The tables are `[tokens, pairs]`, and x is `[..., tokens, heads, dim]`."""
    turned, rest = x.tensor_split([2 * cos.shape[-1]], -1)
    axis = -1 if interleaved else -2
    a, b = turned.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2), rest], -1)


@row("flash_attn_func")
@pytest.mark.parametrize(("queries", "keys"), LENGTHS)
def test_flash_attn(check, qkv, queries, keys):
    q, k, v = (x.transpose(1, 2).contiguous() for x in qkv(queries, keys))
    for causal, left, right in BANDS:
        theirs = partial(attend, scale=0.2, causal=causal, window=(left, right))
        out = check(lambda q, k, v, f=theirs, **_: f(q, k, v), q=q, k=k, v=v, s=0.2, c=causal, l=left, r=right)
        assert out.is_contiguous()


@row("flash_attn_varlen_func")
@pytest.mark.parametrize(("causal", "left", "right"), [*BANDS, (False, -1, 0)])
def test_flash_attn_varlen(check, sequences, causal, left, right):
    def theirs(q, k, v, cu_q, cu_k, s, **_):
        return attend_each(q, k, v, cu_q, cu_k, scale=s, causal=causal, window=(left, right))

    check(theirs, **sequences(LENGTHS), s=0.2, c=causal, l=left, r=right)


def check_alibi(check, qkv, queries, keys, causal, autocast):
    def theirs(q, k, v, m, **_):
        return attend(*(x.transpose(1, 2) for x in (q, k, v)), causal=causal, slopes=m).transpose(1, 2)

    q, k, v = qkv(queries, keys)
    if autocast and q.dtype == torch.float32:
        pytest.skip("autocast is to a 16-bit type")
    for shape in [(4,), (2, 4)]:
        # Multiples of 1/64, whose products with a position are exact in fp32 but not in 16 bits
        slopes = torch.randint(1, 32, shape, device=q.device) / 64
        with torch.autocast(q.device.type, q.dtype if autocast else None, enabled=autocast):
            check(theirs, q=q, k=k, v=v, m=slopes, queries=queries, keys=keys)


@row("`alibi_slopes=m`")
@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
@pytest.mark.parametrize(("queries", "keys"), [*LENGTHS, (1024, 19)])
def test_alibi(check, qkv, queries, keys, autocast):
    check_alibi(check, qkv, queries, keys, False, autocast)


@row("alibi_slopes=m, causal=True")
@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
@pytest.mark.parametrize(("queries", "keys"), [*LENGTHS, (19, 2048)])
def test_causal_alibi(check, qkv, queries, keys, autocast):
    check_alibi(check, qkv, queries, keys, True, autocast)


@pytest.mark.parametrize("argument", ["bias", "mask"])
def test_autocast_leaves_what_is_added_to_the_scores(device, argument):
    need_attention(device, torch.float16)
    q, k, v = random(3, 1, 2, 40, 32, device=device, dtype=torch.float16)
    added = {argument: 1000 + random(2, 1, 40, device=device, dtype=torch.float32)}
    with torch.autocast(device, torch.float16):
        [actual], [*_, gradient] = gradients(fusedops.attention, q.float(), k.float(), v.float(), **added)
    [expected], [*_, expected_gradient] = gradients(fusedops.attention, q, k, v, **added)
    assert torch.equal(actual, expected)
    torch.testing.assert_close(gradient, expected_gradient)


@row("apply_rotary_emb")
@pytest.mark.parametrize(("interleaved", "pairs"), list(itertools.product([False, True], [16, 6])))
def test_flash_attn_rotary(check, make, interleaved, pairs):
    def theirs(q, k, cos, sin, tokens, interleaved):
        return [rotate(x, cos[:tokens], sin[:tokens], interleaved) for x in (q, k)]

    q, k, angles = make(2, 13, 4, 32), make(2, 13, 2, 32), make(50, pairs)
    check(theirs, q=q, k=k, cos=angles.cos(), sin=angles.sin(), tokens=13, interleaved=interleaved)


def builtin(q, k, v, **options):
    """Its plain form: the fused ones keep more than the type's precision, and differ by device."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


@row("enable_gqa=True")
@pytest.mark.parametrize("kind", ["none", "boolean", "additive"])
def test_sdpa(check, qkv, make, kind):
    (q, k, v), numbers = qkv(19, 53), make(2, 1, 19, 53)
    mask = {"none": None, "boolean": numbers > 0, "additive": numbers}[kind]
    check(lambda q, k, v, mask, s: builtin(q, k, v, attn_mask=mask, scale=s), q=q, k=k, v=v, mask=mask, s=0.2)


@row("is_causal=True")
@pytest.mark.parametrize(("queries", "keys"), LENGTHS)
def test_causal_sdpa(check, qkv, queries, keys):
    q, k, v = qkv(queries, keys)
    check(lambda q, k, v, **_: builtin(q, k, v, is_causal=True), q=q, k=k, v=v, queries=queries, keys=keys)


@row("PyTorch `layer_norm")
def test_layer_norm(check, make):
    x = make(3, 5, 72, scale=0.01)  # small, so that the default eps counts
    check(lambda x, w, b: F.layer_norm(x, [72], w, b), x=x, w=make(72), b=make(72))


@row("PyTorch `rms_norm")
def test_rms_norm(check, make):
    check(lambda x, w, eps: F.rms_norm(x, [72], w, eps), x=make(3, 5, 72), w=make(72), eps=0.1)


@row("addmm")
@pytest.mark.parametrize(("function", "batch"), [(torch.addmm, ()), (torch.baddbmm, (3,))], ids=["addmm", "baddbmm"])
def test_addmm(check, make, function, batch):
    a, b, c = make(*batch, 9, 40), make(*batch, 40, 24), make(9, 24)
    check(lambda a, b, c, x, y: function(c, a, b, beta=y, alpha=x), a=a, b=b, c=c, x=0.5, y=2.0)


@row("candle-extensions `flash_attn_varlen")
@pytest.mark.parametrize(("causal", "lengths"), [(False, LENGTHS), (True, [(37, 37), (1, 1), (19, 19)])])
def test_candle_attention(check, sequences, causal, lengths):
    def theirs(q, k, v, cu_q, cu_k, s, c, **_):
        return attend_each(q, k, v, cu_q, cu_k, scale=s, causal=c, from_first_key=True)

    check(theirs, **sequences(lengths), s=0.2, c=causal)


@row("fused_add_layer_norm")
def test_candle_layer_norm(check, make):
    def theirs(x, res, gamma, beta, eps):
        return F.layer_norm(x + res, [72], gamma, beta, eps), x + res

    check(theirs, x=make(9, 72), res=make(9, 72), gamma=make(72), beta=make(72), eps=0.1)


@row("fused_add_rms_norm")
def test_candle_rms_norm(check, make):
    def theirs(x, res, gamma, beta, eps):
        return F.rms_norm(x + res, [72], gamma, eps) + beta, x + res

    check(theirs, x=make(9, 72), res=make(9, 72), gamma=make(72), beta=make(72), eps=0.1)


@row("apply_rotary_inplace")
@pytest.mark.parametrize("is_neox", [False, True])
def test_candle_rotary(check, make, is_neox):
    def theirs(q, k, cos, sin, is_neox):
        return [rotate(x, cos, sin, not is_neox) for x in (q, k)]

    q, k, angles = make(13, 4, 32), make(13, 2, 32), make(13, 16)
    turned = check(theirs, q=q, k=k, cos=angles.cos(), sin=angles.sin(), is_neox=is_neox)
    assert torch.equal(turned[0], q) and torch.equal(turned[1], k)


@row("fused_matmul")
@pytest.mark.parametrize("batch", [(), (3,)], ids=["one", "batch"])
@pytest.mark.parametrize("act", ["relu", "gelu_tanh"])
def test_candle_matmul(check, make, batch, act):
    def theirs(a, b, out, alpha, beta, bias, act):
        """a is M x K, b is N x K, the bias has M entries, and the result is N x M."""
        y = alpha * torch.einsum("...mk,...nk->...nm", a, b) + beta * out + bias
        return y.relu() if act == "relu" else F.gelu(y, approximate="tanh")

    a, b, out = make(*batch, 24, 40), make(*batch, 9, 40), make(*batch, 9, 24)
    check(theirs, a=a, b=b, out=out, alpha=0.25, beta=2.0, bias=make(24), act=act)


def test_every_row_has_a_test():
    marks = (
        mark for name, test in globals().items() if name.startswith("test_") for mark in getattr(test, "pytestmark", ())
    )
    tested = [mark.args[1][0] for mark in marks if mark.args[0] == "ours"]
    assert sorted(tested) == sorted(ROWS.values())
    assert len(ROWS) == MANUAL.partition("| Their call |")[2].count("\n| ")

"""flash-attn 2's functions. The references follow its documentation."""

import math
import re
from functools import partial

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from fusedops import flash_attn as fa
from tests import reference
from tests.accuracy import assert_accurate, gradients, widen
from tests.tensors import ints, need_attention, offsets, paged, random

OPTIONS = [{}, {"causal": True, "softmax_scale": 0.2}, {"window_size": (20, 5), "softcap": 4.0}]


@pytest.fixture
def make(device, dtype):
    need_attention(device, dtype)
    return partial(random, device=device, dtype=dtype)


def ours(softmax_scale=None, window_size=(-1, -1), **options):
    return options | {"scale": softmax_scale, "window_left": window_size[0], "window_right": window_size[1]}


def dense(q, k, v, **options):
    return reference.attention(*(x.transpose(1, 2) for x in (q, k, v)), **ours(**options)).transpose(1, 2)


def varlen(*inputs, **options):
    return reference.attention_varlen(*inputs, **ours(**options))


def compare(function, plain, *inputs, **options):
    function, plain = partial(function, **options), partial(plain, **options)
    assert_accurate(gradients(function, *inputs), gradients(plain, *inputs), gradients(plain, *widen(inputs)))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_dense_and_its_packed_forms(make, options):
    q, kv, qkv = make(2, 113, 4, 64), make(2, 203, 2, 2, 64), make(2, 130, 3, 4, 64)
    compare(fa.flash_attn_func, dense, q, *kv.unbind(2), **options)
    compare(fa.flash_attn_kvpacked_func, lambda q, kv, **rest: dense(q, *kv.unbind(2), **rest), q, kv, **options)
    compare(fa.flash_attn_qkvpacked_func, lambda qkv, **rest: dense(*qkv.unbind(2), **rest), qkv, **options)
    assert fa.flash_attn_qkvpacked_func(qkv).is_contiguous()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_varlen_and_its_packed_forms(make, device, options):
    q, kv, qkv = make(235, 4, 64), make(357, 2, 2, 64), make(235, 3, 4, 64)
    lengths = offsets([5, 200, 0, 30], device), offsets([300, 17, 40, 0], device), 200, 300
    compare(fa.flash_attn_varlen_func, varlen, q, *kv.unbind(1), *lengths, **options)

    def of_kv(q, kv, *lengths, **options):
        return varlen(q, *kv.unbind(1), *lengths, **options)

    def of_qkv(qkv, ends, longest, **options):
        return varlen(*qkv.unbind(1), ends, ends, longest, longest, **options)

    compare(fa.flash_attn_varlen_kvpacked_func, of_kv, q, kv, *lengths, **options)
    compare(fa.flash_attn_varlen_qkvpacked_func, of_qkv, qkv, lengths[0], 200, **options)


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
@pytest.mark.parametrize("causal", [False, True])
def test_alibi(make, device, shape, causal):
    options = {"alibi_slopes": torch.rand(shape, device=device) * 0.3, "causal": causal}
    for queries, keys in [(113, 203), (150, 40), (20, 25)]:
        compare(fa.flash_attn_func, dense, make(2, queries, 4, 64), *make(2, 2, keys, 2, 64), **options)
    lengths = offsets([5, 200], device), offsets([300, 170], device), 200, 600
    compare(fa.flash_attn_varlen_func, varlen, make(205, 4, 64), *make(2, 470, 2, 64), *lengths, **options)
    inputs = make(2, 3, 4, 64), *make(2, 2, 300, 2, 64)
    assert_accurate(fa.flash_attn_func(*inputs, **options), dense(*inputs, **options), dense(*widen(inputs), **options))


def test_deterministic(make):
    inputs = make(3, 2, 900, 4, 64)
    first, second = (gradients(fa.flash_attn_func, *inputs, deterministic=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_dropout_is_given_by_position_and_follows_the_seed(make):
    qkv, results = make(2, 70, 3, 4, 64), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(fa.flash_attn_qkvpacked_func(qkv, 0.3, None, True))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


def test_return_attn_probs_gives_the_log_sum_exp(make):
    inputs = make(2, 70, 4, 64), *make(2, 2, 60, 2, 64)
    _, lse, weights = fa.flash_attn_func(*inputs, causal=True, return_attn_probs=True)
    heads = [x.transpose(1, 2) for x in inputs]
    plain = [reference.attention(*x, causal=True, return_lse=True)[1][..., 10:] for x in (heads, widen(heads))]
    assert_accurate(lse[..., 10:], *plain)
    assert (lse[..., :10] == math.inf).all() and weights.numel() == 0


def test_varlen_with_a_block_table(make, device, dtype):
    k, v, table = paged([300, 17], 256, [(2, 64)] * 2, device, dtype)
    inputs = make(75, 4, 64), k, v, offsets([70, 5], device), offsets([300, 17], device), 70, 300
    plain = partial(varlen, block_table=table, seqused_k=ints([300, 17], device))
    assert_accurate(fa.flash_attn_varlen_func(*inputs, block_table=table), plain(*inputs), plain(*widen(inputs)))


def with_kvcache(q, k_cache, v_cache, k, v, cos, sin, cache_seqlens, table, rotary_interleaved=True, **options):
    """Gives the result, the log-sum-exp and both caches."""
    caches, size, rows = (k_cache.clone(), v_cache.clone()), k_cache.shape[1], []
    advances = options.get("causal") or "window_size" in options
    for sample, length in enumerate(cache_seqlens.tolist()):
        query, key, new = q[sample], k[sample], torch.arange(length, length + k.shape[1], device=q.device)
        if cos is not None:
            at = length + advances * torch.arange(len(query), device=q.device)
            query = reference.rotary(query, query, cos[at, None], sin[at, None], rotary_interleaved)[0]
            key = reference.rotary(key, key, cos[new, None], sin[new, None], rotary_interleaved)[0]
        for cache, x in zip(caches, (key, v[sample]), strict=True):
            cache[table[sample, new // size], new % size] = x
        rows.append(query)
    ends = offsets([q.shape[1]] * len(q), q.device)
    pages = {"seqused_k": cache_seqlens + k.shape[1], "block_table": table, "return_lse": True}
    out, lse = varlen(torch.cat(rows), *caches, ends, None, 0, 0, **pages, **options)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1), *caches


@pytest.mark.parametrize("layout", ["rows", "cache_batch_idx", "block_table"])
@pytest.mark.parametrize(
    ("tokens", "pairs", "options"),
    [
        (1, 0, {"causal": False}),
        (1, 32, {"causal": True}),
        (3, 8, {"causal": False, "rotary_interleaved": False}),
        (70, 16, {"window_size": (40, 0), "rotary_interleaved": False}),
    ],
)
def test_with_kvcache(make, device, layout, tokens, pairs, options):
    tables = {"rows": [[0], [1], [2]], "cache_batch_idx": [[4], [0], [2]]}
    table = ints(tables.get(layout) or torch.randperm(21).view(3, 7).tolist(), device)
    caches = make(2, *((21, 32) if layout == "block_table" else (5, 203)), 2, 64)
    new, lengths = make(2, 3, tokens, 2, 64), ints([0, 127, 203 - tokens], device)
    inputs = make(3, tokens, 4, 64), *caches, *new, *(make(2, 203, pairs) if pairs else [None, None]), lengths
    options = options | {"alibi_slopes": torch.rand(3, 4, device=device) * 0.1}
    expected = [with_kvcache(*each, table, **options) for each in (inputs, widen(inputs))]
    places = {"rows": {}, "cache_batch_idx": {layout: table[:, 0]}, "block_table": {layout: table}}[layout]
    actual = fa.flash_attn_with_kvcache(*inputs, **places, **options, return_softmax_lse=True)
    assert_accurate((*actual, *caches), *expected)


@pytest.mark.parametrize("length", [None, 77])
def test_with_kvcache_and_nothing_to_append(make, length):
    q, k, v = make(2, 2, 4, 64), *make(2, 2, 150, 2, 64)
    plain = [
        dense(*x, causal=True) for x in ((q, k[:, :length], v[:, :length]), widen((q, k[:, :length], v[:, :length])))
    ]
    assert_accurate(fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, causal=True), *plain)


@pytest.mark.parametrize(
    ("lengths", "table", "complaint"),
    [
        ([32, 32], [[0, 1], [2, 3]], "sequence 0 has 33 keys, but room for only 32"),
        ([-1, -9], [[0, 1], [2, 3]], "cache_seqlens is -1 for sequence 0"),
        ([16, 3], [[0, -1], [4, 3]], "gives -1 for key 16 of sequence 0"),
    ],
)
def test_a_token_with_no_place_raises_on_the_cpu_and_is_never_written(make, device, lengths, table, complaint):
    caches, new = make(2, 4, 16, 2, 64), make(3, 2, 1, 2, 64)
    before, places = caches.clone(), {"cache_seqlens": ints(lengths, device), "block_table": ints(table, device)}
    if device == "cpu":
        with pytest.raises(ValueError, match=complaint):
            fa.flash_attn_with_kvcache(new[0], *caches, *new[1:], **places)
    else:
        fa.flash_attn_with_kvcache(new[0], *caches, *new[1:], **places)
    assert torch.equal(caches, before)


def test_what_is_refused_is_named_and_changes_no_cache(make, device):
    q, caches, index = make(2, 1, 2, 64), make(2, 2, 16, 2, 64), ints([0, 1], device)
    before, new = caches.clone(), {"k": q, "v": q, "cache_seqlens": 3}
    for complaint, options in {
        "cache_leftpad": new | {"cache_leftpad": index},
        "num_splits": new | {"num_splits": 2},
        "need k, v and cache_seqlens": {"k": q, "v": q},
        "rotary_sin need k and v": {"rotary_cos": q[0, 0], "rotary_sin": q[0, 0]},
        "given together": new | {"rotary_cos": q[0, 0]},
        "cannot both be given": new | {"cache_batch_idx": index, "block_table": index[:, None]},
        "cache_seqlens is 16": new | {"cache_seqlens": 16},
        "cache_seqlens is int64": new | {"cache_seqlens": index.long()},
    }.items():
        with pytest.raises((ValueError, NotImplementedError), match=complaint):
            fa.flash_attn_with_kvcache(q, *caches, **options)
    assert torch.equal(caches, before)
    with pytest.raises(NotImplementedError, match="return_attn_probs"):
        fa.flash_attn_func(q, q, q, 0.1, return_attn_probs=True)
    with pytest.raises(ValueError, match=r"alibi_slopes has shape \[3\]"):
        fa.flash_attn_func(q, q, q, alibi_slopes=torch.ones(3, device=device))
    with pytest.raises(ValueError, match=r"qkv has shape .* must be \[batch, tokens, 3, heads, dim\]"):
        fa.flash_attn_qkvpacked_func(q[:, :, None])
    with pytest.raises(TypeError, match="sinks"):
        fa.flash_attn_kvpacked_func(q, torch.stack([q, q], 2), sinks=None)


@pytest.mark.parametrize("backend", ["inductor", "fusedops"])
def test_they_compile(device, backend):
    def step(q, caches, lengths, tables):
        q = fa.flash_attn_func(q, q, q, causal=True) + fa.flash_attn_func(q, q, q)
        return fa.flash_attn_with_kvcache(q, *caches, q, -q, *tables, lengths, causal=True)

    make = partial(random, device=device, dtype=torch.float16)
    q, caches, rest = make(2, 3, 2, 32), [make(2, 40, 2, 32) for _ in "kv"], (ints([5, 30], device), make(2, 40, 8))
    twins = [x.clone() for x in caches]
    actual = torch.compile(step, backend=backend, fullgraph=True)(q, caches, *rest)
    torch.testing.assert_close((actual, caches), (step(q, twins, *rest), twins), rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_append_writes_each_layers_own_part_of_one_tensor(device, dynamic):
    def step(q, caches, lengths):
        q = fa.flash_attn_with_kvcache(q, caches[1, 0].clone(), caches[1, 1].clone(), q, -q, cache_seqlens=lengths)
        for layer in range(2):
            q = fa.flash_attn_with_kvcache(q, caches[layer, 0], caches[layer, 1], q, -q, cache_seqlens=lengths)
        return fa.flash_attn_with_kvcache(q, caches[2, 0, :, 8:], caches[2, 1, :, 8:], q, -q, cache_seqlens=lengths)

    make = partial(random, device=device, dtype=torch.float16)
    q, caches, lengths = make(2, 3, 4, 32), make(3, 2, 2, 48, 4, 32), ints([5, 30], device)
    twin = caches.clone()
    actual = torch.compile(step, backend="fusedops", fullgraph=True, dynamic=dynamic)(q, caches, lengths)
    torch.testing.assert_close((actual, caches), (step(q, twin, lengths), twin), rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
@torch.inference_mode()
def test_a_compiled_append_copies_no_cache_that_was_passed_in(device, dynamic):
    def step(q, k_cache, v_cache, lengths):
        for _ in range(2):
            q = fa.flash_attn_with_kvcache(q, k_cache, v_cache, q, -q, cache_seqlens=lengths)
        return q

    make = partial(random, device=device, dtype=torch.float16)
    q, caches, lengths = make(2, 3, 4, 32), [make(2, 48, 4, 32) for _ in "kv"], ints([5, 30], device)
    twins, compiled = [x.clone() for x in caches], torch.compile(step, backend="fusedops", dynamic=dynamic)
    actual, (code,) = run_and_get_code(compiled, q, *caches, lengths)
    torch.testing.assert_close((actual, caches), (step(q, *twins, lengths), twins), rtol=0, atol=0)
    assert len(re.findall(r"attention_append.*(, arg\d+_1){3}, buf", code)) == 2  # the caches and the lengths


def test_autograd_learns_that_a_saved_cache_was_written(device):
    q, cache = (random(1, size, 2, 32, device=device, dtype=torch.float16) for size in (1, 16))
    loss = (q.clone().requires_grad_() * cache).sum()
    fa.flash_attn_with_kvcache(q, cache, cache.clone(), q, q, cache_seqlens=3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

"""Seeded random shapes, strides, types and masks. The same examples run on every device."""

from functools import partial

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.accuracy import check_op
from tests.reference import ACTIVATIONS
from tests.tensors import LAYOUTS, ints, offsets, paged, random, runs_attention

dtypes = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])
head_sizes = st.sampled_from([16, 48, 64, 128, 168])
head_pairs = st.sampled_from([(64, 64), (128, 128), (192, 128), (20, 44), (320, 64)])
windows = st.just(-1) | st.integers(0, 200)
score_options = st.fixed_dictionaries(
    {
        "causal": st.booleans(),
        "window_left": windows,
        "window_right": windows,
        "softcap": st.sampled_from([0.0, 0.0, 4.0]),
        "scale": st.sampled_from([None, 0.05]),
    }
)


def maker(data, device, attention=False):
    """A function of a shape that gives a random tensor of one drawn type, each time in a drawn layout."""
    torch.manual_seed(0)
    dtype = data.draw(dtypes)
    if attention and not runs_attention(device, dtype):
        dtype = torch.float16
    make = partial(random, device=device, dtype=dtype)
    return lambda *shape, **options: LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](make(*shape, **options))


def sizes(data, *limits):
    return [data.draw(st.integers(1, limit)) for limit in limits]


@given(data=st.data(), dim=head_sizes, options=score_options, mask=st.sampled_from([None, "boolean", "additive"]))
def test_attention(device, data, dim, options, mask):
    make = maker(data, device, attention=True)
    batch, kv_heads, group, queries, keys = sizes(data, 3, 2, 3, 300, 400)
    if mask is not None:
        added = make(*(data.draw(st.sampled_from([size, 1])) for size in (batch, kv_heads * group, queries, keys)))
        mask = added if mask == "additive" else added > data.draw(st.sampled_from([-3, 0, 2]))
    k, v = make(batch, kv_heads, keys, dim), make(batch, kv_heads, keys, dim)
    check_op("attention", make(batch, kv_heads * group, queries, dim), k, v, mask, **options)


@given(data=st.data(), dim=head_sizes, options=score_options, spare=st.integers(1, 70))
def test_attention_varlen(device, data, dim, options, spare):
    make = maker(data, device, attention=True)
    count, kv_heads, group = sizes(data, 6, 2, 3)
    queries, keys = (data.draw(st.lists(st.integers(0, 270), min_size=count, max_size=count)) for _ in "qk")
    q = make(sum(queries) + spare, kv_heads * group, dim)
    k, v = (make(sum(keys) + spare, kv_heads, dim) for _ in "kv")
    check_op("attention_varlen", q, k, v, offsets(queries, device), offsets(keys, device), 270, 270, **options)


@given(data=st.data(), dims=head_pairs, options=score_options, most_queries=st.sampled_from([4, 200]))
def test_attention_with_sinks_and_its_log_sum_exp(device, data, dims, options, most_queries):
    make = maker(data, device, attention=True)
    batch, kv_heads, group, queries, keys = sizes(data, 3, 2, 3, most_queries, 400)
    q, (k, v) = make(batch, kv_heads * group, queries, dims[0]), (make(batch, kv_heads, keys, dim) for dim in dims)
    check_op("attention", q, k, v, sinks=make(kv_heads * group), return_lse=True, **options)


@given(data=st.data(), dims=head_pairs, options=score_options, most_queries=st.sampled_from([1, 8, 200]))
def test_paged_attention(device, data, dims, options, most_queries):
    make = maker(data, device, attention=True)
    count, kv_heads, group, steps = sizes(data, 6, 2, 3, 9)
    queries, keys = (
        data.draw(st.lists(st.integers(0, n), min_size=count, max_size=count)) for n in (most_queries, 400)
    )
    q = make(sum(queries) + 2, kv_heads * group, dims[0])
    k, v, table = paged(keys, 16 * steps, [(kv_heads, dim) for dim in dims], device, q.dtype)
    pages = {"seqused_k": ints(keys, device), "block_table": table, "return_lse": True}
    check_op("attention_varlen", q, k, v, offsets(queries, device), None, most_queries, 400, **pages, **options)


@given(data=st.data(), name=st.sampled_from(["add_layer_norm", "add_rms_norm"]), unit=st.sampled_from([1, 8, 64]))
def test_norms(device, data, name, unit):
    make, make_residual, make_gain = (maker(data, device) for _ in range(3))
    batch, rows, units = sizes(data, 3, 40, 90)
    width = 16 + units * unit
    bias = make_gain(width) if data.draw(st.booleans()) else None
    check_op(name, make(batch, rows, width), make_residual(batch, rows, width), make_gain(width), bias)


@given(data=st.data(), interleaved=st.booleans(), unit=st.sampled_from([1, 8]), rest=st.integers(0, 3))
def test_rotary(device, data, interleaved, unit, rest):
    make, make_table = maker(data, device), maker(data, device)
    batch, heads, kv_heads, tokens, units = sizes(data, 3, 5, 3, 40, 9)
    dim, table = (2 * units + rest) * unit, (data.draw(st.sampled_from([1, batch])), 1, tokens, units * unit)
    q, k = make(batch, heads, tokens, dim), make(batch, kv_heads, tokens, dim)
    check_op("rotary", q, k, make_table(*table), make_table(*table), interleaved=interleaved)


@given(data=st.data(), activation=st.sampled_from(list(ACTIVATIONS)), unit=st.sampled_from([1, 8]))
def test_products(device, data, activation, unit):
    make = maker(data, device)
    rows, inputs, outputs = sizes(data, 300, 40, 40)
    inputs, outputs = inputs * unit, outputs * unit
    x, bias, residual = make(2, rows, inputs), make(outputs), make(2, rows, outputs)
    weight, up = (make(outputs, inputs, scale=inputs**-0.5) for _ in range(2))
    check_op("linear", x, weight, bias, activation=activation, residual=residual)
    check_op("gated_linear", x, weight, up, activation=activation)
    check_op("matmul", x, weight.T, bias, residual, alpha=0.7, beta=-1.5, activation=activation)


@given(
    data=st.data(), activation=st.sampled_from(list(ACTIVATIONS)), unit=st.sampled_from([1, 8]), parts=st.integers(1, 2)
)
def test_experts(device, data, activation, unit, parts):
    make = maker(data, device, attention=True)
    tokens, chosen, count, width, inner = sizes(data, 200, 4, 9, 40, 40)
    width, inner = 8 + width * unit, inner * unit
    indices = torch.randint(-1, count + 1, (tokens, chosen), device=device)
    layers = make(count, parts * inner, width, scale=width**-0.5), make(count, width, inner, scale=inner**-0.5)
    check_op("experts", make(tokens, width), indices, make(tokens, chosen), *layers, activation=activation)

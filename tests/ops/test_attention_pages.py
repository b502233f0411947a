"""`seqused_k` and `block_table`."""

import math

import pytest
import torch

import fusedops
from tests.accuracy import check_gradients, check_op
from tests.tensors import ints, need_attention, offsets, paged, random


@pytest.fixture
def call(device, dtype):
    """Gives the arguments by name."""
    need_attention(device, dtype)

    def make(queries, keys, page_size=16, dim=64, value_dim=None, heads=8, spare=0):
        k, v, table = paged(keys, page_size, [(2, dim), (2, value_dim or dim)], device, dtype)
        tensors = {"q": random(sum(queries) + spare, heads, dim, device=device, dtype=dtype), "k": k, "v": v}
        bounds = {"max_seqlen_q": max(queries, default=0), "max_seqlen_k": max(keys, default=0)}
        lengths = {"cu_seqlens_q": offsets(queries, device), "cu_seqlens_k": None, "seqused_k": ints(keys, device)}
        return tensors | bounds | lengths | {"block_table": table}

    return make


def check(arguments, **options):
    return check_op("attention_varlen", **arguments | options)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("page_size", [16, 48, 64, 256])
def test_lengths_either_side_of_a_page_s_edge(call, page_size, dim):
    keys = [0, 1, *(pages * page_size + off for pages in (1, 3) for off in (-1, 0, 1)), 700]
    for queries in ([1] * 9, [3, 0, 8, 1, 2, 5, 1, 4, 7], [5, 1, 130, 0, 1, 64, 200, 17, 300]):
        check(call(queries, keys, page_size, dim), causal=True, return_lse=True)


@pytest.mark.parametrize("queries", [[1, 1, 2], [9, 12, 20], [150, 1, 70]])
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (192, 128), (512, 512), (20, 20)])
def test_with_the_other_options(call, device, queries, dim, value_dim):
    keys = [30, 17, 25] if queries[0] == 9 else [500, 31, 260]
    arguments = call(queries, keys, 32, dim, value_dim, spare=40)
    options = {"window_left": 100, "softcap": 5.0, "sinks": torch.randn(8, device=device), "return_lse": True}
    assert not check(arguments, **options)[0][-40:].any()


@pytest.mark.parametrize("keys", [[9000], [3000, 20], [300 + 23 * i for i in range(70)]], ids=["one", "two", "many"])
def test_each_way_to_split_the_keys(call, keys):
    check(call([1] * len(keys), keys, dim=128, spare=3), return_lse=True)


@pytest.mark.parametrize("queries", [1, 40])
def test_shared_pages(call, queries):
    arguments = call([queries] * 3, [100, 70, 32])
    arguments["block_table"][1:, :2] = arguments["block_table"][0, :2]
    check(arguments, causal=True)


@pytest.mark.parametrize("queries", [1, 40])
def test_pages_are_read_where_they_lie(call, queries):
    """One pool holds both K and V with the heads outermost, and the table is a slice."""
    arguments = call([queries] * 2, [300, 70])
    both = torch.stack([arguments["k"], arguments["v"]], 1).transpose(2, 3).contiguous().transpose(2, 3)
    arguments |= {"k": both[:, 0], "v": both[:, 1], "block_table": arguments["block_table"][:, :-1]}
    check(arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fusedops.attention_varlen(**arguments)
    assert not any("copy" in event.name for event in profile.events())


@pytest.mark.parametrize(("queries", "keys"), [([], []), ([1, 1], [0, 0]), ([20], [0]), ([0, 0], [5, 5])])
def test_nothing_to_attend_to(call, queries, keys):
    arguments = call(queries, keys, spare=2)
    assert not check(arguments).any()
    if not any(keys):
        assert not check(arguments | {name: arguments[name][:0] for name in "kv"}).any()


@pytest.mark.parametrize("queries", [[1, 2, 1, 1], [70, 1, 130, 20]])
def test_used_keys_without_pages(packed, device, queries):
    inputs, used = packed(queries, [200] * 4), [129, 0, 200, 7]
    for x in inputs[1:3]:
        x.unflatten(0, (4, 200))[torch.arange(200) >= torch.tensor(used)[:, None]] = math.nan
    options = {"seqused_k": ints(used, device), "causal": True}
    check_op("attention_varlen", *inputs, **options)
    _, dk, dv = check_gradients("attention_varlen", *inputs, **options)
    assert not dk[129:400].any() and not dv[129:400].any()


BAD = {
    "block_table gives -1 for key 16 of sequence 1": {"block_table": [[0, 1, 2], [3, -1, 4]]},
    "block_table gives 2147483647 for key 0": {"block_table": [[2**31 - 1, 1, 2], [3, 0, 4]]},
    "seqused_k is -3 for sequence 0": {"seqused_k": [-3, 20]},
    "seqused_k is 2147483647 for sequence 1, which has room for only 64": {"seqused_k": [40, 2**31 - 1]},
    "max_seqlen_k is 40, but sequence 0 has 41": {"seqused_k": [41, 20]},
    "cu_seqlens_q reaches 900": {"cu_seqlens_q": [0, 900, 901]},
}


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("complaint", BAD)
def test_bad_values_raise_on_the_cpu_and_stay_in_bounds_on_a_gpu(call, device, queries, complaint):
    good = call([queries] * 2, [40, 20])
    bad = good | {name: ints(values, device) for name, values in BAD[complaint].items()}
    if device == "cpu":
        with pytest.raises(ValueError, match=complaint):
            fusedops.attention_varlen(**bad)
    else:
        fusedops.attention_varlen(**bad)
    check(good)


def test_bad_arguments(call):
    good = call([1, 1], [40, 20])
    for complaint, change in {
        "block_table needs seqused_k": {"seqused_k": None},
        "cu_seqlens_k is None": {"block_table": None},
        "block_table is int64, but must be int32": {"block_table": good["block_table"].long()},
        r"block_table has shape \[1, 4\]": {"block_table": good["block_table"][:1]},
        r"seqused_k has shape \[1\]": {"seqused_k": good["seqused_k"][:1]},
        "the page size is 12, but must be a multiple of 16": {name: good[name][:, :12] for name in "kv"},
        r"must be \[pages, page_size, heads, dim\]": {"k": good["k"][0]},
    }.items():
        with pytest.raises(ValueError, match=complaint):
            fusedops.attention_varlen(**good | change)
    with pytest.raises(NotImplementedError, match="no gradient through block_table"):
        fusedops.attention_varlen(**good | {"q": good["q"].requires_grad_()})


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 70])
def test_a_cuda_graph_follows_the_table_and_the_lengths(queries):
    k, v, table = paged([320, 320], 16, [(2, 64)] * 2, "cuda", torch.float16)
    q, used = random(2 * queries, 8, 64, device="cuda", dtype=torch.float16), ints([9, 300], "cuda")
    arguments = q, k, v, offsets([queries] * 2, "cuda"), None, queries, 320
    fusedops.attention_varlen(*arguments, seqused_k=used, block_table=table)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fusedops.attention_varlen(*arguments, seqused_k=used, block_table=table)
    table.copy_(table.flip(0))
    used.add_(17)
    graph.replay()
    assert torch.equal(out, check_op("attention_varlen", *arguments, seqused_k=used, block_table=table))

"""What may follow packed rows. All axes have one size, so that no shape can stand in for a proof."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.accuracy import assert_accurate, widen
from tests.rewrite.harness import Rewritten
from tests.rewrite.test_skip_padding import ON, kept_rows
from tests.tensors import need_attention

SIZE = 8


@pytest.fixture
def inputs(device):
    need_attention(device, torch.float32)
    real = torch.rand(SIZE, SIZE, device=device) > 0.5
    real[:, 3], real[0, 4:] = True, False
    return torch.randn(SIZE, SIZE, SIZE, device=device), torch.randn(4, SIZE, SIZE, device=device) / 2, real


def attend(x, weights, real, attention=None):
    q, k, v = (F.linear(x, weight)[:, None] for weight in weights[:3])
    y = attention(q, k, v, real) if attention else F.scaled_dot_product_attention(q, k, v, real[:, None, None])
    return x + y[:, 0]


def compare(function, inputs, rows=...):
    backend = Rewritten(**ON)
    actual = torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    assert_accurate(actual[rows], function(*inputs)[rows], function(*widen(inputs))[rows])
    return actual, backend.report


PER_TOKEN = {
    "pointwise": lambda h, w, real: F.softplus(h) * w[0] + w[1, 0] + w[2, :, :1, None],
    "through a transpose": lambda h, w, real: h.permute(2, 0, 1).cumsum(0).permute(1, 2, 0),
    "merged rows": lambda h, w, real: (h.flatten(0, 1) @ w[3]).view(SIZE, SIZE, -1),
    "pieces": lambda h, w, real: torch.stack(h.chunk(2, -1)[::-1], 2).softmax(2).flatten(2),
    "a second attention": lambda h, w, real: attend(h, w.flip(0), real),
    "scalars": lambda h, w, real: F.normalize(h, dim=-1).sum(-1),
}


@pytest.mark.parametrize("name", PER_TOKEN)
def test_per_token_ops_are_packed(inputs, name):
    real = inputs[2]
    actual, report = compare(lambda x, w, real: PER_TOKEN[name](attend(x, w, real), w, real), inputs, kept_rows(real))
    assert report.packed == report.fused["attention"] and not actual[~kept_rows(real)].any(), str(report)


BLIND = {
    "first row": lambda h, w, real: h[:, 0].tanh(),
    "last row": lambda h, w, real: h[:, -1].sum(0),
    "one position": lambda h, w, real: h[:, 5:6].mean(0),
    "masked mean": lambda h, w, real: (h * real[..., None].to(h.dtype)).sum(1) / real.sum(1, keepdim=True),
    "masked maximum": lambda h, w, real: h.masked_fill(~real[..., None], -1e9).amax(1),
    "masked, then narrowed": lambda h, w, real: h.masked_fill(~real[..., None], -1e9).half().amax(1),
    "masked logits": lambda h, w, real: h.sum(-1).masked_fill(~real, -1e9),
    "logits with the mask added": lambda h, w, real: h.sum(-1) + (1 - real.to(h.dtype)) * -1e30,
    "another mask": lambda h, w, real: torch.where(real[..., None], 2.0, h).sum(1),
    "a transposed mask": lambda h, w, real: (h * real.T[..., None]).sum(1),
    "masked, then reversed": lambda h, w, real: ((m := h * real[..., None]) + m.flip(1))[:, 2],
    "one row of one sample": lambda h, w, real: h[0, -1],
    "one row of a slice": lambda h, w, real: h[:, 1:][:, -1],
    "a list of rows": lambda h, w, real: h[:, [0, -1]],
    "narrow": lambda h, w, real: h.narrow(1, -1, 1),
    "the last two": lambda h, w, real: h[:, -2:],
    "a flattened index": lambda h, w, real: h.flatten(0, 1)[-1],
    "a padded row of each sample": lambda h, w, real: h[torch.arange(SIZE), real.int().argmin(1)],
    "a shifted loss that counts padding": lambda h, w, real: F.cross_entropy(h[:, :-1].mT, real[:, 1:].long()),
    "a real row of each sample": lambda h, w, real: F.linear(h[torch.arange(SIZE), real.int().argmax(1)], w[0]),
}


@pytest.mark.parametrize("name", BLIND)
def test_readers_that_need_no_skipped_row_get_eagers_result(inputs, name):
    _, report = compare(lambda x, w, real: BLIND[name](attend(x, w, real), w, real), inputs)
    assert report.packed == 1, str(report)


def written(h, w, real):
    h[:, 1] = h[:, 6]
    return h


MIXING = {
    "mean": lambda h, w, real: h.mean(1),
    "cumsum": lambda h, w, real: h.cumsum(1),
    "softmax": lambda h, w, real: h.softmax(0),
    "conv1d": lambda h, w, real: F.conv1d(h.mT, w[:3].permute(1, 2, 0), padding=1),
    "linear": lambda h, w, real: F.linear(h.mT, w[0]),
    "matmul": lambda h, w, real: w[0] @ h,
    "add": lambda h, w, real: h + h.transpose(0, 1),
    "sub": lambda h, w, real: h[:, 2:] - h[:, :-2],
    "shifted by one": lambda h, w, real: h[:, 1:] * h[:, :-1],
    "most of the rows": lambda h, w, real: h[:, 1:],
    "rows that the states choose": lambda h, w, real: h[torch.arange(SIZE), (h[..., 0] * real).argmax(1)],
    "roll": lambda h, w, real: h.roll(2, 1),
    "layer_norm": lambda h, w, real: F.layer_norm(h, [SIZE, SIZE]),
    "_flash_attention": lambda h, w, real: F.scaled_dot_product_attention(h, h, h),
    "cross_entropy": lambda h, w, real: F.cross_entropy(h[..., 0], real.int().argmax(1)),
    "in place": written,
}


@pytest.mark.parametrize("name", MIXING)
def test_an_op_that_mixes_tokens_leaves_the_graph_padded(inputs, name):
    _, report = compare(lambda x, w, real: MIXING[name](attend(x, w, real), w, real), inputs)
    [miss] = [miss for miss in report.skipped if miss.family == "skip_padding"]
    assert report.packed == 0 and "may read padded rows" in miss.reason and __file__ in miss.source


def test_tokens_may_mix_before_the_first_attention(inputs):
    _, report = compare(lambda x, w, real: attend(x.cumsum(1).tanh(), w, real), inputs, inputs[2])
    assert report.packed == 1


def test_masks_and_tables_that_are_returned_stay_whole(inputs):
    def function(x, w, real):
        table, labels = torch.arange(SIZE**3, device=x.device).view(x.shape).cos(), torch.where(real, 5, -100)
        return attend(x + table, w, real) * labels[..., None], table, labels, ~real

    backend = Rewritten(**ON)
    torch.testing.assert_close(torch.compile(function, backend=backend)(*inputs)[1:], function(*inputs)[1:])
    assert backend.report.packed == 1


def test_a_bias_for_each_position_is_no_shared_bias(inputs):
    compare(lambda x, w, real: F.linear(attend(x, w, real), w[0], w[1]), inputs, inputs[2])


def later(q):
    return torch.ones(SIZE, SIZE, dtype=torch.bool, device=q.device).triu(1)


MASKS = {
    "added": lambda q, k, v, real: (q @ k.mT / 4 + (1.0 - real[:, None, None].to(q.dtype)) * -10000).softmax(-1) @ v,
    "filled": lambda q, k, v, real: (q @ k.mT / 4).masked_fill(real[:, None, None] == 0, -math.inf).softmax(-1) @ v,
    "with a bias": lambda q, k, v, real: (
        (q @ k.mT / 4 + later(q) * 0.5).masked_fill(~real[:, None, None], -math.inf).softmax(-1) @ v
    ),
    "with any other mask": lambda q, k, v, real: F.scaled_dot_product_attention(
        q, k, v, real[:, None, None] & later(q).flip(0)
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(inputs, name):
    _, report = compare(lambda x, w, real: attend(x, w, real, MASKS[name]), inputs, inputs[2])
    assert report.packed == 1, str(report)


def test_the_queries_of_a_cross_attention_have_no_padding(inputs):
    def function(x, w, real):
        q, k, v = (F.linear(y, weight)[:, None] for y, weight in zip((x.flip(0), x, x), w, strict=False))
        return F.scaled_dot_product_attention(q, k, v, real[:, None, None])

    assert compare(function, inputs)[1].packed == 0


def test_a_real_token_that_would_read_all_values_leaves_the_graph_padded(inputs):
    def attention(q, k, v, real):
        return (q @ k.mT / 4).masked_fill(~(real[:, None, None] & later(q)), -1e9).softmax(-1) @ v

    _, report = compare(lambda x, w, real: attend(x, w, real, attention), inputs)
    assert "may see no key" in str(report)


def test_a_graph_that_is_left_padded_warns_once(inputs):
    def broken(x, w, real):
        h = attend(x, w, real)
        torch._dynamo.graph_break()
        return h.mean(1)

    with pytest.warns(UserWarning, match="despite skip_padding, because it ends at a graph break") as caught:
        torch.testing.assert_close(torch.compile(broken, backend="fusedops", options=ON)(*inputs), broken(*inputs))
    assert sum("fusedops" in str(warning.message) for warning in caught) == 1


def attend_after_a_break(x, w, real):
    torch._dynamo.graph_break()
    return attend(x, w, real)


def mean_in_a_loop(x, w, real):
    for _ in range(2):  # a break in a loop makes Dynamo give up this function, and compile those that it calls
        torch._dynamo.graph_break()
        mean = attend(x, w, real).mean(1)
    return mean


@pytest.mark.parametrize("function", [mean_in_a_loop, lambda *inputs: attend_after_a_break(*inputs).mean(1)])
def test_a_whole_inner_function_stays_padded_for_its_caller(inputs, function):
    backend = Rewritten(**ON)
    torch.testing.assert_close(torch.compile(function, backend=backend)(*inputs), function(*inputs))
    assert backend.report.fused["attention"] == 1 and not backend.report.packed


def test_the_rest_of_the_compiled_function_itself_is_packed(inputs):
    backend, real = Rewritten(**ON), inputs[2]
    actual = torch.compile(attend_after_a_break, backend=backend)(*inputs)
    torch.testing.assert_close(actual[real], attend(*inputs)[real])
    assert backend.report.packed == 1

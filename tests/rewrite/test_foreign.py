"""What the patterns cannot see into costs the fusions that touch it, and no others."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.testing._internal.two_tensor import TwoTensor
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

import fusedops
from tests.rewrite.harness import Rewritten, check
from tests.rewrite.models import GROUPED, LAYERS, batch, build, counts
from tests.rewrite.test_skip_padding import assert_matches_where_real, packing, ragged
from tests.tensors import need_attention


def block(x, w):
    return F.layer_norm(F.gelu(F.linear(x, w)) + x, [16], w[0])


def vmapped(rule, real):
    """As transformers makes a mask from a rule on a sample, a head, a query and a key."""
    for axis in reversed(range(4)):
        rule = torch.vmap(rule, tuple(0 if each == axis else None for each in range(4)))
    samples, length = real.shape
    return rule(*(torch.arange(size) for size in (samples, 1, length, length)))


# Each rule, the band that it must give, and whether a plan is left.
RULES = {
    "causal": (lambda real, b, h, i, j: j <= i, (None, 0), False),
    "a window": (lambda real, b, h, i, j: ((i - j).abs() < 3) & torch.ops.aten.index(real, [b, j]), (-2, 2), True),
    "by the query": (lambda real, b, h, i, j: (i % 2 == 0) | (j == 0), (None, None), True),
    "in floats": (lambda real, b, h, i, j: j * 0.5 <= i, (None, None), True),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", RULES)
def test_masks_made_with_vmap(name, dynamic):
    rule, band, has_plan = RULES[name]

    def attend(q, real):
        return F.scaled_dot_product_attention(q, q, q, vmapped(lambda *indices: rule(real, *indices), real))

    backend = check(attend, torch.randn(3, 2, 9, 8), torch.rand(3, 9) > 0.3, dynamic=dynamic, attention=1)
    [call] = backend.calls("_flash_attention")
    assert (call.args[5:7], call.args[7] is not None) == (band, has_plan)


def embedding_gemma(device):
    need_attention(device, torch.float32)
    config = hf.Gemma3TextConfig(**GROUPED, sliding_window=8, use_bidirectional_attention=True, use_cache=False)
    return hf.Gemma3TextModel(config).to(device).eval()


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_padding_is_skipped_under_a_mask_made_with_vmap(device, dynamic):
    model, inputs = embedding_gemma(device), ragged(device)
    compiled, backend = packing(model, dynamic=dynamic)
    assert_matches_where_real(compiled(**inputs), model, inputs)
    assert backend.report.packed == LAYERS and not backend.report.skipped, str(backend.report)


def scaled_in_place(row):
    return row.mul_(2).sum()


def with_a_write_inside_vmap(x, w):
    h = F.linear(x, w)
    before = h + 1
    return block(before, w), torch.vmap(scaled_in_place)(h), h + 1


FOREIGN = {
    "vmap": lambda x, w: block(torch.vmap(lambda row: F.layer_norm(row, [16]).cumsum(0))(x), w),
    "grad": lambda x, w: block(torch.func.grad(lambda y: y.sin().sum())(x), w),
    "jvp": lambda x, w: block(torch.func.jvp(torch.sin, (x,), (x,))[1], w),
    "a write inside vmap": with_a_write_inside_vmap,
}


@pytest.mark.parametrize("name", FOREIGN)
def test_the_rest_fuses_around_a_transform(name):
    check(FOREIGN[name], torch.randn(5, 16), torch.randn(16, 16), norm=1, linear=1)


def test_gradients_pass_through_vmap():
    x, w = (torch.randn(size, 16, requires_grad=True) for size in (5, 16))
    with torch.enable_grad():
        results = torch.compile(FOREIGN["vmap"], backend="fusedops", fullgraph=True)(x, w), FOREIGN["vmap"](x, w)
        torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), (x, w)) for y in results), atol=1e-4, rtol=1e-4)


def test_a_subclass_is_carried_through_and_returned():
    def function(x, w, pair):
        return F.layer_norm(pair + block(x, w), [16])

    inputs, backend = (
        (torch.randn(5, 16), torch.randn(16, 16), TwoTensor(torch.randn(5, 16), torch.randn(5, 16))),
        Rewritten(),
    )
    actual, expected = torch.compile(function, backend=backend, fullgraph=True)(*inputs), function(*inputs)
    torch.testing.assert_close((actual.a, actual.b), (expected.a, expected.b))
    assert backend.report.fused["norm"] == backend.report.fused["linear"] == 1


def test_a_sparse_tensor_in_an_exported_program():
    class Sparse(torch.nn.Module):
        def forward(self, x, w, links):
            return block(torch.sparse.mm(links, x), w)

    inputs = torch.randn(5, 16), torch.randn(16, 16), torch.eye(5).flip(0).to_sparse()
    program = fusedops.rewrite(torch.export.export(Sparse(), inputs))
    assert "fusedops._linear" in str(program.graph)
    torch.testing.assert_close(program.module()(*inputs), Sparse()(*inputs))


def quantised(names):
    model = build("llama", "cpu")
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(16)), lambda _, name: name.endswith(names))
    return model


@pytest.mark.parametrize(("names", "lost"), [("0.mlp.down_proj", 0), ("_proj", LAYERS)])
def test_the_rest_fuses_around_torchao_weights(names, lost, reports):
    model, inputs = quantised(names), batch("cpu") | {"use_cache": False}
    actual = torch.compile(model, backend="fusedops", fullgraph=True)(**inputs)
    torch.testing.assert_close(actual[0], model(**inputs)[0], atol=1e-4, rtol=1e-4)
    assert [report.fused for report in reports] == [counts("llama") | {"linear": LAYERS - lost}]


@pytest.mark.parametrize(
    "make", [lambda: quantised("0.mlp.down_proj"), lambda: embedding_gemma("cpu")], ids=["torchao", "vmap"]
)
def test_an_exported_program_fuses_around_them(make):
    model, inputs = make(), batch("cpu") | {"use_cache": False}
    program = fusedops.rewrite(torch.export.export(model, (), inputs))
    assert sum("fusedops._flash_attention.default" in str(node.target) for node in program.graph.nodes) == LAYERS
    torch.testing.assert_close(program.module()(**inputs)[0], model(**inputs)[0], atol=1e-4, rtol=1e-4)

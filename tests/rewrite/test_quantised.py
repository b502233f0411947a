"""Layers with 8-bit operands, as torchao, transformers and hand-written code spell them."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao import quantization as ao
from torchao.float8.inference import Float8MMConfig
from torchao.quantization.quantize_.workflows import Float8Tensor, QuantizeTensorToFloat8Kwargs
from transformers.integrations import compressed_tensors

import fusedops
from fusedops import _native
from fusedops.ops.call import Call
from fusedops.patterns.linear import plain, with_rotary
from tests.accuracy import assert_accurate
from tests.optimize.harness import EVERYTHING, assert_same_generation, generator, prompts
from tests.rewrite.harness import Rewritten
from tests.rewrite.models import LAYERS, batch, build, counts
from tests.rewrite.test_generate import compiled_by, generate
from tests.tensors import need_attention

FP8 = torch.float8_e4m3fn
SIZES = {"head_dim": 64, "partial_rotary_factor": 1.0, "hidden_size": 64, "intermediate_size": 96}


def with_torchao(config, layer):
    ao.quantize_(layer, config)
    return layer


def with_fp8_rows(granularity, layer):
    """What `Float8DynamicActivationFloat8WeightConfig` makes, which refuses a machine without a GPU."""
    options = {"granularity": granularity, "mm_config": Float8MMConfig(use_fast_accum=True)}
    weight = Float8Tensor.from_hp(
        layer.weight.data, **options, act_quant_kwargs=QuantizeTensorToFloat8Kwargs(**options)
    )
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def from_a_checkpoint(layer):
    if torch.__version__ < "2.13":
        pytest.skip("Dynamo cannot trace `scaled_mm`")
    new = compressed_tensors.CompressedTensorsFP8Linear(*layer.weight.shape[::-1])
    numbers, scales = compressed_tensors.quantize_fp8_per_row(layer.weight.data)
    new.weight, new.weight_scale = (nn.Parameter(x, requires_grad=False) for x in (numbers, scales[None]))
    new.bias = layer.bias
    return new


class ByHand(nn.Module):
    def __init__(self, layer):
        super().__init__()
        scale = layer.weight.data.abs().amax(1) / 127
        self.register_buffer("weight", (layer.weight.data / scale[:, None]).round().clamp(-127, 127).to(torch.int8))
        self.register_buffer("scale", scale)
        self.bias = layer.bias

    def forward(self, x):
        y = F.linear(x, self.weight.to(x.dtype)) * self.scale
        return y if self.bias is None else y + self.bias


WEIGHT_ONLY = {
    "int8": partial(with_torchao, ao.Int8WeightOnlyConfig()),
    "fp8 weights": partial(with_torchao, ao.Float8WeightOnlyConfig()),
    "by hand": ByHand,
}
BY_ROW = {"fp8 by row": partial(with_fp8_rows, ao.PerRow()), "checkpoint": from_a_checkpoint}
SCHEMES = WEIGHT_ONLY | BY_ROW | {"fp8 by tensor": partial(with_fp8_rows, ao.PerTensor())}


def quantise(model, scheme):
    if scheme not in WEIGHT_ONLY and next(model.parameters()).is_cuda and _native.Card.of_device(0).arch != 90:
        pytest.skip("only Hopper has our FP8 product")
    model = copy.deepcopy(model).requires_grad_(False)
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and name != "lm_head":
            model.set_submodule(name, SCHEMES[scheme](layer))
    return model


def padded(device):
    """On the right. On the left attention gives rows of zeros, which torchao's FP8 rounding turns into NaN."""
    return batch(device) | {
        "attention_mask": (torch.arange(37) < torch.tensor([[37], [5], [20], [1]])).long().to(device)
    }


def products(backend):
    nodes = [node for graph in backend.graphs for node in graph.nodes]
    return [
        Call.of(node) for node in nodes if str(node.target).startswith("fusedops._") and "linear" in str(node.target)
    ]


def assert_reads_bytes(backend, scheme, outputs):
    """No widened weight and no product of the library's is left."""
    calls = products(backend)
    weights = [getattr(call, name).meta["example_value"] for call in calls for name in call.weight_names()]
    assert sum(weight.shape[0] for weight in weights if weight.itemsize == 1) == outputs
    assert all((call.x_scale is None) == (scheme in WEIGHT_ONLY) for call in calls)
    assert not any(backend.calls(name) for name in ("mm", "linear", "addmm", "_scaled_mm", "_scaled_mm_v2"))


@pytest.fixture
def joins_everywhere(monkeypatch):
    monkeypatch.setattr(with_rotary, "runs_on_hopper", lambda _: True)
    monkeypatch.setattr(plain, "_runs_on_our_products", lambda _: True)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_layer_gives_what_it_gave(device, scheme, dynamic):
    """Both sides round the same x, so only the last rounding may differ. Quantising itself costs five times that."""
    need_attention(device, torch.bfloat16)
    model, backend = nn.Sequential(nn.Linear(96, 80), nn.GELU()).to(device, torch.bfloat16), Rewritten()
    model, x = quantise(model, scheme), torch.randn(3, 40, 96).to(device, torch.bfloat16)
    actual, expected = torch.compile(model, backend=backend, dynamic=dynamic, fullgraph=True)(x), model(x)
    assert (actual - expected).float().norm() < torch.finfo(torch.bfloat16).eps * expected.float().norm()
    assert backend.report.fused["linear"] == 1 and not backend.report.skipped
    assert_reads_bytes(backend, scheme, 80)
    assert [call.fast_sums for call in products(backend)] == [scheme.startswith("fp8 by")]


def compare_models(name, device, scheme, inputs, backend, rows=..., **options):
    """Against the model before it was quantised, so the error that is allowed is the quantised model's own."""
    need_attention(device, torch.bfloat16)
    whole = build(name, device, torch.bfloat16, sizes=SIZES if name != "bert" else {"intermediate_size": 96})
    model, inputs = quantise(whole, scheme), inputs | {"use_cache": False}
    actual = torch.compile(model, backend=backend, fullgraph=True, **options)(**inputs)[0]
    assert_accurate(actual[rows], model(**inputs)[0][rows], whole.float()(**inputs)[0][rows])
    return sum(layer.out_features for layer in whole.modules() if type(layer) is nn.Linear)


@pytest.mark.slow_unless("llama-(int8|fp8 by row|checkpoint)|bert-fp8 by row")
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", ["llama", "qwen3", "phi3", "bert"])
def test_models_keep_every_fusion(device, joins_everywhere, name, scheme):
    backend = Rewritten()
    assert_reads_bytes(backend, scheme, compare_models(name, device, scheme, padded(device), backend))
    assert backend.report.fused == counts(name) and not backend.report.skipped
    assert len(backend.calls("_linear_rotary")) == LAYERS * (name != "bert")
    assert len(backend.calls("_norm_float8")) == 2 * LAYERS * (scheme in BY_ROW and name != "bert")


@pytest.mark.slow_unless("by row")
@pytest.mark.parametrize("scheme", [*WEIGHT_ONLY, *BY_ROW])
def test_padding_is_skipped_where_scales_are_by_token(device, joins_everywhere, scheme):
    backend, inputs = Rewritten(skip_padding=True), padded(device)
    real = inputs["attention_mask"].bool()
    assert_reads_bytes(backend, scheme, compare_models("llama", device, scheme, inputs, backend, real, dynamic=True))
    assert backend.report.packed == LAYERS, str(backend.report)
    assert len(backend.calls("_norm_float8")) == 2 * LAYERS * (scheme in BY_ROW)


def test_a_scale_over_all_tokens_keeps_the_padding():
    backend = Rewritten(skip_padding=True)
    compare_models("llama", "cpu", "fp8 by tensor", padded("cpu"), backend)
    assert not backend.report.packed and backend.report.skipped


@pytest.mark.inductor
@pytest.mark.parametrize("scheme", ["int8", "fp8 by row"])
def test_through_inductor(device, scheme):
    compare_models("llama", device, scheme, padded(device), "fusedops")


@pytest.mark.inductor
def test_decoding_reads_the_bytes_and_sees_them_change(device):
    eager = quantise(generator("llama", device, num_hidden_layers=1), "int8")
    model, inputs = fusedops.optimize(copy.deepcopy(eager)), prompts(eager)
    assert_same_generation(model, eager, inputs)
    for each in model, eager:
        each.model.layers[0].mlp.up_proj.weight.qdata.neg_()
    assert_same_generation(model, eager, inputs)


@pytest.mark.slow_unless("int8")
@pytest.mark.parametrize("scheme", ["int8", "fp8 by row"])
def test_a_decoding_step_keeps_its_joins(device, joins_everywhere, scheme):
    model, backend = generator("llama", device, torch.bfloat16, num_hidden_layers=1, **SIZES), Rewritten()
    whole, model, inputs = copy.deepcopy(model).float(), quantise(model, scheme), prompts(model, rows=1)
    forced = {"tokens": 2, "sequence_bias": [[[5], 1e4]], **EVERYTHING}
    results = [generate(model, inputs, **forced, **how) for how in (compiled_by(backend, mode="default"), {})]
    text = results[0].sequences[:, :-1]
    assert_accurate(*(each.logits[-1] for each in results), whole(text).logits[:, -1])
    [call] = map(Call.of, backend.calls("_linear_cache_rotary"))
    assert call.scale2 is not None and (call.x_scale is None) == (scheme in WEIGHT_ONLY)


@pytest.mark.parametrize(
    "config",
    [ao.Int8DynamicActivationInt8WeightConfig(), ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))],
    ids=["int8 activations", "4 bits"],
)
def test_another_scheme_runs_as_it_is_and_is_reported(config):
    model, backend = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.LayerNorm(32)).requires_grad_(False), Rewritten()
    ao.quantize_(model, config)
    x = torch.randn(20, 64)
    torch.testing.assert_close(torch.compile(model, backend=backend, fullgraph=True)(x), model(x))
    assert backend.report.fused["norm"] == 1 and not any(call.scale0 for call in products(backend))
    assert ["quantised" in miss.reason for miss in backend.report.skipped] == [True]


LOOKALIKES = {
    "a scale by input": lambda x, w, s: F.linear(x, w.float() * s),
    "a scale by row of x": lambda x, w, s: F.linear(x, w.float()) * s[:, None],
    "a bias before the scale": lambda x, w, s: F.linear(x, w.float(), s) * s,
    "a weight that is not turned": lambda x, w, s: x @ (w.float() * s[:, None]),
    "a turned weight with a scale by input": lambda x, w, s: x @ (w.T.float() * s[:, None]),
    "a zero point": lambda x, w, s: F.linear(x, (w.float() - 3) * s[:, None]),
    "a shuffled scale": lambda x, w, s: F.linear(x, w.float()) * s.view(4, 8).T.reshape(32),
    "a product that is read too": lambda x, w, s: (y := F.linear(x, w.float())) * s + y,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes(name):
    def function(x, w, s):
        return F.gelu(LOOKALIKES[name](F.layer_norm(x, [32]), w, s))

    inputs = torch.randn(32, 32), torch.randint(-128, 128, (32, 32), dtype=torch.int8), torch.rand(32) / 100
    actual = torch.compile(function, backend=Rewritten(), fullgraph=True)(*inputs)
    torch.testing.assert_close(actual, function(*inputs), atol=1e-3, rtol=1e-4)


def rounded_rows(y, largest=lambda y: y.abs().amax(-1, keepdim=True), limit=448, top=448):
    scale = largest(y) / top
    return (y / scale).clamp(-limit, limit).to(FP8).float(), scale


ROUNDINGS = {
    "plain": (rounded_rows, True),
    "down a column": (partial(rounded_rows, largest=lambda y: y.abs().amax(0, keepdim=True).T), False),
    "no magnitude": (partial(rounded_rows, largest=lambda y: y.amax(-1, keepdim=True)), False),
    "a floor": (partial(rounded_rows, largest=lambda y: y.abs().amax(-1, keepdim=True).clamp(min=3)), False),
    "a lower limit": (partial(rounded_rows, limit=240), False),
    "a lower top": (partial(rounded_rows, top=240), False),
    "a norm that is read too": (lambda y: (*rounded_rows(y), y), False),
}


@pytest.mark.parametrize("name", ROUNDINGS)
def test_only_the_known_rounding_joins_the_norm(name):
    def function(x):
        return rounding(F.rms_norm(x, [32]))

    (rounding, joins), backend, x = ROUNDINGS[name], Rewritten(), torch.randn(32, 32)
    torch.testing.assert_close(torch.compile(function, backend=backend, fullgraph=True)(x), function(x))
    assert len(backend.calls("_norm_float8")) == joins

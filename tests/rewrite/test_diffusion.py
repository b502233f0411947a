"""Diffusion and vision transformers, with the joins that only Hopper takes turned on everywhere."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from fusedops.ops.call import Call
from fusedops.patterns.linear import plain, with_rotary
from tests.accuracy import assert_accurate, gradients, widen
from tests.rewrite.harness import Rewritten, check
from tests.tensors import need_attention, random

diffusers = pytest.importorskip("diffusers")
HEADS = {"num_attention_heads": 2, "attention_head_dim": 64}


@pytest.fixture(autouse=True)
def everywhere(monkeypatch):
    monkeypatch.setattr(with_rotary, "runs_on_hopper", lambda _: True)
    monkeypatch.setattr(plain, "runs_on_hopper", lambda _: True)
    monkeypatch.setattr(plain, "_runs_on_our_products", lambda _: True)
    monkeypatch.setattr(plain, "SMALL_RESULT", 0)


@pytest.fixture
def make(device):
    need_attention(device, torch.bfloat16)
    return lambda *shape: random(*shape, device=device, dtype=torch.bfloat16, scale=0.3)


def flux(make):
    sizes = {"joint_attention_dim": 32, "pooled_projection_dim": 16, "axes_dims_rope": (16, 24, 24)}
    model = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=2, **HEADS, **sizes)
    inputs = {"hidden_states": make(2, 150, 64), "encoder_hidden_states": make(2, 70, 32), "timestep": make(2).abs()}
    places = {"img_ids": (make(150, 3) * 50).round(), "txt_ids": (make(70, 3) * 50).round()}
    return model, inputs | places | {"pooled_projections": make(2, 16)}


def wan(make):
    model = diffusers.WanTransformer3DModel(num_layers=2, ffn_dim=96, text_dim=32, freq_dim=32, **HEADS)
    text = make(2, 70, 32)
    return model, {"hidden_states": make(2, 16, 3, 10, 12), "encoder_hidden_states": text, "timestep": make(2).abs()}


def qwen_image(make):
    sizes = {"joint_attention_dim": 32, "axes_dims_rope": (16, 24, 24)}
    model = diffusers.QwenImageTransformer2DModel(num_layers=2, **HEADS, **sizes)
    inputs = {"hidden_states": make(2, 144, 64), "encoder_hidden_states": make(2, 70, 32), "timestep": make(2).abs()}
    return model, inputs | {"img_shapes": [[(1, 12, 12)]] * 2}


def sd3(make):
    sizes = {"joint_attention_dim": 32, "caption_projection_dim": 128, "pooled_projection_dim": 16}
    model = diffusers.SD3Transformer2DModel(sample_size=24, num_layers=2, pos_embed_max_size=12, **HEADS, **sizes)
    inputs = {"hidden_states": make(2, 16, 24, 24), "encoder_hidden_states": make(2, 70, 32)}
    return model, inputs | {"timestep": make(2).abs(), "pooled_projections": make(2, 16)}


def dinov2(make):
    config = hf.Dinov2Config(hidden_size=128, num_hidden_layers=2, num_attention_heads=2, mlp_ratio=1)
    return hf.Dinov2Model(config), {"pixel_values": make(2, 3, 224, 224)}


# How often each op is called, and how many of the norms have a gate.
EXPECTED = {
    flux: {"_linear_into": 4, "_linear_rotary": 2, "_rotary": 0, "gated": 7},
    wan: {"_norm_rotary": 4, "_rotary": 0, "gated": 4},
    qwen_image: {"_linear_into": 4, "_rotary": 0, "gated": 6},
    sd3: {"_linear_into": 4, "gated": 6},
    dinov2: {"gated": 4},
}


def run_beside_eager(build, make, backend, **options):
    model, inputs = build(make)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1 * (parameter.dim() == 1)
    model = torch.nn.Module.to(model, make(1)).eval()
    actual = torch.compile(model, backend=backend, fullgraph=True, **options)(**inputs)[0]
    twin = torch.nn.Module.to(copy.deepcopy(model), torch.float32)
    wide = {name: x.float() if torch.is_tensor(x) else x for name, x in inputs.items()}
    assert_accurate(actual, model(**inputs)[0], twin(**wide)[0])


@pytest.mark.slow_unless("False-(flux|wan|dinov2)")
@pytest.mark.parametrize("build", EXPECTED, ids=lambda build: build.__name__)
@pytest.mark.parametrize("dynamic", [False, True])
def test_models(make, build, dynamic):
    run_beside_eager(build, make, backend := Rewritten(), dynamic=dynamic)
    found = {name: len(backend.calls(name)) for name in EXPECTED[build]}
    found["gated"] = sum(Call.of(node).gate is not None for node in backend.norms())
    assert found == EXPECTED[build] and all(miss.family == "linear" for miss in backend.report.skipped)


@pytest.mark.slow
def test_flux_through_inductor(make):
    run_beside_eager(flux, make, "fusedops")


def turn(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-b, a], -1).flatten(-2) * sin


def joint(text, image, weights, angles, change=None, axis=-1):
    """Two streams of tokens, each with projections of its own."""
    pieces = [
        [F.linear(x, weight).unflatten(-1, (-1, 64)) for weight in own]
        for x, own in zip((text, image), weights, strict=True)
    ]
    extra = change(pieces, text) if change else None
    q, k, v = (torch.cat(both, 1) for both in zip(*pieces, strict=True))
    cos, sin = (f(angles).repeat_interleave(2, axis)[..., None, :] for f in (torch.cos, torch.sin))
    return turn(q, cos, sin), turn(k, cos, sin), v * 2, *([] if extra is None else [extra])


def swapped_values(pieces, _text):
    pieces[0][2], pieces[1][2] = pieces[1][2], pieces[0][2]


def text_written(_pieces, text):
    text.mul_(2)


def value_written(pieces, _text):
    pieces[0][2][0] = 1


CHANGES = {
    "none": None,
    "the values in the other order": swapped_values,
    "a value read again": lambda pieces, _: pieces[0][2] + 1,
    "a key read again": lambda pieces, _: pieces[1][1] + 1,
    "x written": text_written,
    "a value written": value_written,
}


@pytest.mark.parametrize("dynamic", ["", "L['text'],L['image'],L['angles']"], ids=["static", "dynamic"])
@pytest.mark.parametrize("change", CHANGES)
def test_two_streams_are_written_in_place_only_if_nothing_can_tell(make, change, dynamic):
    def attend(text, image, weights, angles):
        return joint(text, image, weights, angles, CHANGES[change])

    weights = [[make(128, 72) for _ in "qkv"] for _ in range(2)]
    with torch.compiler.config.patch(dynamic_sources=dynamic):
        graph = check(attend, make(2, 70, 72), make(2, 200, 72), weights, make(2, 270, 32) * 9, rotary=1)
    assert len(graph.calls("_linear_into")) == 2 * (change == "none")


def test_a_table_whose_neighbours_differ_keeps_its_own_pass(make):
    weights = [[make(128, 72) for _ in "qkv"] for _ in range(2)]

    def attend(*inputs):
        return joint(*inputs, axis=-2)

    graph = check(attend, make(2, 70, 72), make(2, 200, 72), weights, make(2, 135, 64) * 9, rotary=1)
    assert graph.calls("_rotary") and not graph.calls("_linear_into") and not graph.calls("_linear_rotary")


@torch.enable_grad()
def test_the_gradient_of_neighbours_turned_in_the_product(make):
    def attend(x, weights):
        angles = torch.arange(200 * 32, device=x.device).view(200, 1, 32).repeat_interleave(2, -1)
        q, k, v = (F.linear(x, weight).unflatten(-1, (-1, 64)) for weight in weights)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return turn(q, cos, sin), turn(k, cos, sin), v

    inputs, backend = (make(2, 200, 72), [make(128, 72) for _ in "qkv"]), Rewritten()
    actual = gradients(torch.compile(attend, backend=backend, fullgraph=True), *inputs)
    assert_accurate(actual, gradients(attend, *inputs), gradients(attend, *widen(inputs)))
    assert "'_linear_rotary'" in str([node.args for node in backend.graphs[0].nodes])


@pytest.mark.parametrize(("widths", "is_split"), [((72, 200), True), ((200, 72), True), ((68, 204), False)])
def test_a_product_reads_the_two_parts_of_its_input_where_they_lie(make, widths, is_split):
    def block(x, first, second, weight, bias):
        return F.linear(torch.cat([F.linear(x, first), F.gelu(F.linear(x, second))], -1), weight, bias)

    graph = check(block, make(2, 300, 64), *(make(width, 64) for width in widths), make(96, 272), make(96), linear=1)
    assert bool(graph.calls("cat")) != is_split


@pytest.mark.parametrize(
    ("cut", "is_whole"),
    [
        (lambda x: [x[:, :3], x[:, 3:]], True),
        (lambda x: [x[:, :-5], x[:, -5:4], x[:, 4:]], True),
        (lambda x: [x[:, 3:], x[:, :3]], False),
        (lambda x: [x[:, :4], x[:, :4]], False),
        (lambda x: [x[:, ::2], x[:, 1::2]], False),
        (lambda x: [x[:, :3], x[:, 4:]], False),
    ],
)
def test_slices_that_are_put_together_again(make, cut, is_whole):
    graph = check(lambda x, y: F.layer_norm(torch.cat(cut(x + y), 1), [8]), *make(2, 8, 8, 8), norm=1)
    assert bool(graph.calls("cat")) != is_whole

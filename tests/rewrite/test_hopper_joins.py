"""The joins that only Hopper takes. The ops are right anywhere, so here every device takes them, at any size."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from fusedops.patterns.linear import patches, plain, with_rotary
from tests.accuracy import assert_accurate
from tests.rewrite.harness import Rewritten, check
from tests.rewrite.models import LAYERS, assert_matches_eager, build, exact_twin, inputs_for
from tests.rewrite.test_generate import compiled_by, generate, prompts, step_logits
from tests.rewrite.test_skip_padding import assert_matches_where_real, packing, ragged
from tests.tensors import need_attention, random

HEADS = {"head_dim": 64, "partial_rotary_factor": 1.0}
SIZES = dict.fromkeys(["llama", "qwen3", "gemma2", "phi3"], HEADS) | {"modernbert": {"hidden_size": 256}}


@pytest.fixture(autouse=True)
def everywhere(monkeypatch):
    monkeypatch.setattr(with_rotary, "runs_on_hopper", lambda _: True)
    monkeypatch.setattr(plain, "runs_on_hopper", lambda _: True)
    monkeypatch.setattr(patches, "is_slow_in_cudnn", lambda _: True)


@pytest.fixture
def make(device):
    return lambda *shape: random(*shape, device=device, dtype=torch.float16, scale=0.3)


@pytest.fixture
def rotating(device, monkeypatch):
    """A model with heads of 64, whose q, k and v are siblings."""
    need_attention(device, torch.float16)
    monkeypatch.setattr(plain, "_runs_on_our_products", lambda _: True)
    return lambda name, **options: build(name, device, torch.float16, sizes=SIZES[name], **options)


@pytest.mark.slow_unless("True-qwen3|False-(llama|phi3)")
@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_rotary_joins_the_projections(rotating, name, dynamic):
    model, backend = rotating(name), Rewritten()
    inputs = inputs_for(model)
    assert_matches_eager(torch.compile(model, backend=backend, dynamic=dynamic)(**inputs), model, inputs)
    assert len(backend.calls("_linear_rotary")) == LAYERS and not backend.calls("_rotary")


@pytest.mark.parametrize("name", ["qwen3", "modernbert"])
def test_packed_rows_join_too(rotating, device, name):
    model, inputs = rotating(name), ragged(device)
    compiled, backend = packing(model)
    assert_matches_where_real(compiled(**inputs), model, inputs)
    assert len(backend.calls("_linear_rotary")) == LAYERS


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_a_decoding_steps_projections_write_the_cache(rotating, device, name, monkeypatch):
    monkeypatch.setattr(plain, "folds_norms", lambda _: True)
    monkeypatch.setitem(plain.FEW_ROWS, "cpu", range(1, 17))
    model, inputs, backend = rotating(name, auto=hf.AutoModelForCausalLM), prompts(device), Rewritten()
    given = generate(model, inputs, 3), inputs["attention_mask"]
    actual = step_logits(model, *given, **compiled_by(backend, mode="default"))
    assert_accurate(actual, step_logits(model, *given), step_logits(exact_twin(model), *given).float())
    assert len(backend.calls("_linear_cache_rotary")) == LAYERS and not backend.calls("_cache_rotary")


@pytest.mark.parametrize("other", ["none", "k read", "v is q", "k and v swapped", "x written"])
def test_projections_that_must_stay_beside_the_cache(make, device, other, monkeypatch):
    def step(x, weights, cos, sin, caches, slots):
        q, k, v = (heads(F.linear(x, weight)) for weight in weights)
        if other == "x written":
            x.mul_(2)
        k, v = {"v is q": (k, q), "k and v swapped": (v, k)}.get(other, (k, v))
        turned = turn(q, cos, sin), turn(k, cos, sin)
        caches[0].index_copy_(2, slots, turned[1])
        caches[1].index_copy_(2, slots, v)
        return turned[0] * 2, k * 2 if other == "k read" else x

    monkeypatch.setattr(plain, "_runs_on_our_products", lambda _: True)
    monkeypatch.setitem(plain.FEW_ROWS, "cpu", range(1, 17))
    ours = [make(2, 1, 64), [make(128, 64) for _ in "qkv"], make(1, 32), make(1, 32), [make(2, 2, 5, 64) for _ in "kv"]]
    eager, slots, backend = copy.deepcopy(ours), torch.tensor([3], device=device), Rewritten()
    actual = torch.compile(step, backend=backend, fullgraph=True)(*ours, slots)
    torch.testing.assert_close((actual, ours), (step(*eager, slots), eager), atol=2e-3, rtol=2e-3)
    assert len(backend.calls("_linear_cache_rotary")) == (other == "none")


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "vit"])
def test_short_products_and_patches_are_ours(device, name):
    need_attention(device, torch.float16)
    model, backend = build(name, device, torch.float16), Rewritten()
    inputs = inputs_for(model)
    assert_matches_eager(torch.compile(model, backend=backend)(**inputs), model, inputs)
    assert not any(map(backend.calls, ("linear", "addmm", "conv2d")))


def turn(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def heads(x):
    return x.unflatten(-1, (-1, 64)).transpose(1, 2)


def overwritten(qkv, q, k, v):
    qkv[..., -1] = 3
    return q, k, v


# From one product and its thirds to q, k and one more result.
SPLITS = {
    "in order": lambda qkv, q, k, v: (q, k, v),
    "k first": lambda qkv, q, k, v: (k, q, v),
    "v between": lambda qkv, q, k, v: (q, v, k),
    "k read unturned": lambda qkv, q, k, v: (q, k, k),
    "the whole read": lambda qkv, q, k, v: (q, k, qkv),
    "v reaching into k": lambda qkv, q, k, v: (q, k, qkv[..., 255:]),
    "v read before": lambda qkv, q, k, v: (q, k, v + 1),
    "samples as heads": lambda qkv, q, k, v: (q.transpose(0, 1), k.transpose(0, 1), v),
    "thirds within heads": lambda qkv, *_: qkv.unflatten(-1, (2, 192)).transpose(1, 2).chunk(3, -1),
    "written": overwritten,
}


@pytest.mark.parametrize("split", SPLITS)
def test_only_leading_columns_that_nothing_else_reads_are_turned(make, split):
    def function(x, weight, cos, sin):
        qkv = F.linear(x, weight)
        q, k, other = SPLITS[split](qkv, *map(heads, qkv.chunk(3, -1)))
        return turn(q, cos, sin), turn(k, cos, sin), other * 2

    inputs = make(2, 70, 32), make(384, 32), make(2, 1, 70, 32), make(2, 1, 70, 32)
    backend = check(function, *inputs, rotary=1 + (split == "written"))
    assert len(backend.calls("_linear_rotary")) == (split == "in order")


@pytest.mark.parametrize("read", ["k", "v"])
def test_a_row_of_a_narrower_k_is_read_unturned(make, monkeypatch, read):
    def function(x, q_weight, k_weight, v_weight, cos, sin):
        q, k, v = (F.linear(x, weight) for weight in (q_weight, k_weight, v_weight))
        row = (k if read == "k" else v)[:, 1]
        q, k = heads(q), heads(k)
        return turn(q, cos, sin), turn(k, cos, sin), row * 2

    monkeypatch.setattr(plain, "_runs_on_our_products", lambda _: True)
    weights = make(256, 32), make(64, 32), make(64, 32)
    backend = check(function, make(2, 72, 32), *weights, make(72, 32), make(72, 32), rotary=1)
    assert len(backend.calls("_linear_rotary")) == (read == "v")


TABLES = {
    "equal": lambda angles: torch.cat([angles, angles], -1) * 0.5,
    "unequal": lambda angles: torch.cat([angles, -angles], -1),
    "shifted": lambda angles: torch.cat([angles, angles], -1) + torch.linspace(0, 1, 64).to(angles),
    "rolled": lambda angles: torch.cat([angles[:, :16], angles, angles[:, 16:]], -1),
}


@pytest.mark.parametrize("table", TABLES)
def test_a_table_for_each_channel_needs_equal_halves(make, table):
    def function(x, weight, angles):
        angles = TABLES[table](angles)
        cos, sin, results = angles.cos(), angles.sin(), []
        for each in heads(F.linear(x, weight)).chunk(2, 1):
            results.append(each * cos + torch.cat([-each[..., 32:], each[..., :32]], -1) * sin)
        return results

    backend = check(function, make(2, 70, 32), make(256, 32), make(70, 32), rotary=1)
    assert len(backend.calls("_linear_rotary")) == (table == "equal")


def test_a_table_for_each_head_stays_apart(make):
    def function(x, weight, cos, sin):
        return [turn(each, cos, sin) for each in heads(F.linear(x, weight)).chunk(2, 1)]

    backend = check(function, make(2, 70, 32), make(256, 32), make(2, 70, 32), make(2, 70, 32), rotary=1)
    assert not backend.calls("_linear_rotary")


def test_a_write_through_a_view_of_a_fused_result_is_seen(make):
    def function(x, weight, cos, sin):
        x = F.layer_norm(x, [32])
        q, k = heads(F.linear(x, weight)).chunk(2, 1)
        x[0].mul_(2)
        return turn(q, cos, sin), turn(k, cos, sin), x

    backend = check(function, make(2, 70, 32), make(256, 32), make(70, 32), make(70, 32), norm=1, rotary=1)
    assert not backend.calls("_linear_rotary")


@pytest.mark.parametrize(
    ("width", "options", "taken"),
    [
        (48, {}, True),
        (50, {}, False),
        (48, {"padding": 1}, False),
        (48, {"stride": 8}, False),
        (48, {"dilation": 2}, False),
    ],
)
def test_patches_that_tile_the_image_become_rows(make, width, options, taken):
    def function(images, weight, bias):
        y = F.conv2d(images, weight, bias, **{"stride": (8, 16)} | options)
        return y, F.layer_norm(y.flatten(2).mT, [24])

    backend = check(function, make(2, 3, 32, width), make(24, 3, 8, 16), make(24), norm=1)
    assert len(backend.calls("conv2d")) == (not taken)


@pytest.mark.parametrize(
    ("channels", "patch", "taken"),
    [(16, (1, 2, 2), True), (3, (2, 4, 3), True), (3, (2, 3), True), (32, (2, 2), False), (3, (1, 1, 1), False)],
)
def test_small_patches_of_few_channels_become_rows(make, channels, patch, taken):
    name = f"conv{len(patch)}d"

    def function(frames, weight, bias):
        y = getattr(F, name)(frames, weight, bias, stride=patch)
        return y, y.view(2, -1), F.layer_norm(y.flatten(2).mT, [24])

    frames = make(2, channels, *(4, 8, 6)[-len(patch) :])
    backend = check(function, frames, make(24, channels, *patch), make(24), norm=1)
    assert len(backend.calls(name)) == (not taken)


@torch.library.custom_op("fusedops_tests::in_memory_order", mutates_args=())
def in_memory_order(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided([x.numel()], [1]).clone()


in_memory_order.register_fake(lambda x: x.new_empty(x.numel()))


def test_another_librarys_kernel_gets_the_strides_that_it_had(make):
    def function(images, weight, cos, sin):
        y = F.conv2d(images, weight, stride=8)
        turned = turn(images.transpose(1, 2), cos, sin)
        return in_memory_order(y.contiguous()), in_memory_order(turned.contiguous())

    assert not check(function, make(2, 3, 16, 16), make(8, 3, 8, 8), make(3, 8), make(3, 8), rotary=1).calls("conv2d")

import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim, export

import fusedops
from tests.rewrite.harness import assert_all_ran, launches
from tests.rewrite.models import assert_matches_eager, batch, build, counts
from tests.tensors import need_attention


def exported(model, device):
    inputs = batch(device) | {"use_cache": False}
    sizes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    with torch.enable_grad():
        shapes = {"input_ids": sizes, "attention_mask": sizes, "use_cache": None}
        return export(model, (), inputs, dynamic_shapes=shapes)


def check_program(run, model, name, device):
    for shape in [(4, 37), (2, 16), (5, 130)]:
        inputs = batch(device, *shape) | {"use_cache": False}
        inputs["attention_mask"].fill_(1)[0, -3:] = 0  # in fp64, transformers gives NaN for a row with no key
        output, ran = launches(run, **inputs)
        assert_all_ran(ran, counts(name))
        assert_matches_eager(output, model, inputs)


@pytest.mark.slow_unless("bert")
@pytest.mark.parametrize(
    ("name", "attention"), [("bert", "sdpa"), ("gpt2", "eager"), ("mistral", "sdpa"), ("gemma2", "eager")]
)
def test_a_rewritten_program_is_saved_and_loaded(device, name, attention):
    need_attention(device, torch.float32)
    model = build(name, device, attn_implementation=attention)
    check_program(reloaded(fusedops.rewrite(exported(model, device))).module(), model, name, device)


@pytest.mark.slow
def test_aot_inductor(device, tmp_path):
    model = build("mistral", device, torch.float16)
    program = fusedops.rewrite(exported(model, device))
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    check_program(torch._inductor.aoti_load_package(package), model, "mistral", device)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def test_sizes_that_only_happen_to_be_equal_are_not_relied_on():
    def function(q, k):
        at = torch.arange(k.shape[2])
        hidden = at < torch.arange(q.shape[2])[:, None]
        return (q @ k.mT).masked_fill(hidden, -1e9).softmax(-1) @ k

    inputs = torch.randn(2, 2, 8, 8), torch.randn(2, 2, 8, 8)
    program = export(Function(function), inputs, dynamic_shapes=({2: Dim("queries")}, {2: Dim("keys")}))
    q, k = torch.randn(2, 2, 11, 8), torch.randn(2, 2, 5, 8)
    result, ran = launches(fusedops.rewrite(program).module(), q, k)
    torch.testing.assert_close(result, function(q, k))
    assert ran["attention"] == 1


def test_the_bodies_of_no_grad_and_autocast_blocks_are_rewritten():
    def function(x, w):
        with torch.no_grad():
            x = F.layer_norm(x, [16], w[0])
        with torch.autocast("cpu"):
            return F.gelu(F.linear(x, w))

    inputs = torch.randn(5, 16), torch.randn(16, 16)
    with torch.enable_grad():
        program = fusedops.rewrite(export(Function(function), inputs))
    result, ran = launches(program.module(), *inputs)
    torch.testing.assert_close(result, function(*inputs))
    assert (ran["norm"], ran["linear"]) == (1, 1)


def test_options_and_errors():
    inputs = torch.randn(5, 16), torch.randn(16, 16)
    program = export(Function(lambda x, w: F.layer_norm(F.relu(x @ w), [16])), inputs)
    assert launches(fusedops.rewrite(program, disable=["norm"]).module(), *inputs)[1]["norm"] == 0
    with pytest.raises(TypeError, match="not a Linear"):
        fusedops.rewrite(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="aoti_compile_and_package"):
        fusedops.rewrite(program, max_autotune=True)
    with pytest.warns(UserWarning, match="fused nothing"):
        fusedops.rewrite(export(Function(torch.add), (inputs[0], inputs[0] + 1)))


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


class Writing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 8, 8))

    def forward(self, input):  # torch.nn's name for it, which shadows a built-in
        mask = torch.zeros(8, 8)
        mask[:, 4:] = -math.inf
        self.total.add_(F.layer_norm(input, [8]))
        return F.scaled_dot_product_attention(input, self.total, input, mask)


def test_a_program_from_a_file_keeps_its_writes_and_its_names():
    model, x = Writing(), torch.randn(2, 8, 8)
    program = reloaded(fusedops.rewrite(reloaded(export(Writing(), (x,))))).module()
    for _ in range(2):
        result, ran = launches(program, x)
        torch.testing.assert_close(result, model(x))
    assert (ran["attention"], ran["norm"]) == (1, 1)


def test_pinned_submodule_calls_are_left_alone():
    program = export(
        torch.nn.Sequential(torch.nn.LayerNorm(8)), (torch.ones(8),), preserve_module_call_signature=("0",)
    )
    with pytest.warns(UserWarning, match="preserve_module_call_signature"):
        fusedops.rewrite(program).validate()

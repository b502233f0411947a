"""`optimize` and `restore` on a module: what compiles, how often, and what stays as it was."""

import copy
import inspect
import io
import subprocess
import sys
import time

import pytest
import torch
import transformers as hf
from accelerate import hooks
from accelerate.utils import convert_outputs_to_fp32

import fusedops
from fusedops import compiler
from tests.optimize.harness import assert_same_generation, generator, prompts
from tests.rewrite.models import LAYERS, assert_matches_eager, batch, build, counts
from tests.tensors import need_attention
from tests.training.harness import assert_trains_like_eager, labelled, step


@pytest.fixture
def bert(device):
    eager = build("bert", device).requires_grad_(False)
    return fusedops.optimize(copy.deepcopy(eager)), eager


@pytest.mark.inductor
@pytest.mark.slow_unless("bert")
@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("name", ["bert", "llama", "t5"])
@torch.no_grad()
def test_two_graphs_serve_every_size(device, name, skip_padding, reports):
    """The first batch has as many rows as tokens, and the second as many tokens as channels."""
    need_attention(device, torch.float32)
    eager = build(name, device)
    model = fusedops.optimize(copy.deepcopy(eager), skip_padding=skip_padding)
    sizes = [(6, 6), (2, 64), (33, 3), (1, 9), (16, 300), (1, 512), (70, 17)]
    for rows, length in sizes + ([] if skip_padding else [(5, 1), (1, 1), (2, 1)]):
        inputs = batch(device, rows, length, padded=length > 1)
        if name == "t5":  # an older Dynamo breaks the graph where an encoder-decoder makes its cache
            inputs |= {"decoder_input_ids": inputs["input_ids"].flip(1), "use_cache": torch.__version__ >= "2.13"}
        real = ... if name == "t5" else inputs["attention_mask"].bool()
        actual, expected = (each(**inputs).last_hidden_state[real] for each in (model, eager))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        assert len(reports) <= (2 if length > 1 else 4)
    assert all(report.fused["attention"] == counts(name)["attention"] for report in reports)
    assert name == "t5" or all(report.packed == LAYERS * skip_padding for report in reports)


@pytest.mark.inductor
@pytest.mark.slow
def test_training_and_evaluation_take_turns(device, reports):
    eager, inputs = labelled("bert", device, sizes={"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})
    model = fusedops.optimize(copy.deepcopy(eager))
    for length in (37, 20):
        cut = {name: x[:, :length].contiguous() if torch.is_tensor(x) else x for name, x in inputs.items()}
        assert_trains_like_eager(step(model.train(), model, cut), eager, cut)
        with torch.no_grad():
            assert_matches_eager(model.eval()(**cut), eager, cut)
    assert len(reports) == 2


def test_a_slice_of_a_batch_shares_its_graph(device, bert, reports):
    (model, eager), inputs = bert, batch(device, rows=6)
    for each in ({name: x[:2] for name, x in inputs.items()}, inputs, {name: x[3:] for name, x in inputs.items()}):
        assert_matches_eager(model(**each), eager, each)
    assert len(reports) == 1


def test_dropout_follows_the_mode(device, bert):
    model, eager = bert
    inputs = batch(device)
    assert not torch.equal(*(model.train()(**inputs)[0] for _ in range(2)))
    assert_matches_eager(model.eval()(**inputs), eager, inputs)


def test_more_than_eight_graphs_stay_compiled(device, reports):
    class Chooser(torch.nn.LayerNorm):
        def forward(self, x, word):
            return super().forward(x) * len(word)

    model, x = fusedops.optimize(Chooser(16, device=device).requires_grad_(False)), torch.randn(3, 16, device=device)
    for size in range(1, 12):
        torch.testing.assert_close(model(x, "a" * size), torch.nn.functional.layer_norm(x, [16]) * size)
    assert [report.fused["norm"] for report in reports] == [1] * 11


def test_a_second_call_changes_nothing(device, bert, reports):
    need_attention(device, torch.float32)
    model, _ = bert
    model(**batch(device))
    before = dict(vars(model))
    assert fusedops.optimize(model) is model and vars(model) == before
    model(**batch(device))
    assert len(reports) == 1
    fusedops.optimize(model, disable=["norm"])(**batch(device))
    assert reports[1].fused == counts("bert") | {"norm": 0}


def test_restore_leaves_no_trace(device, reports):
    model = generator("t5", device)
    before = [set(vars(module)) for module in model.modules()]
    assert fusedops.restore(fusedops.restore(fusedops.optimize(model))) is model
    assert [set(vars(module)) for module in model.modules()] == before
    model.generate(**prompts(model), max_new_tokens=3)
    assert not reports


def test_it_saves_as_before(device, bert, tmp_path):
    (model, eager), inputs = bert, batch(device)
    model(**inputs)
    assert type(model) is type(eager) and inspect.signature(model.forward) == inspect.signature(eager.forward)
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), atol=0, rtol=0)
    model.save_pretrained(tmp_path)
    assert_matches_eager(hf.AutoModel.from_pretrained(tmp_path).to(device)(**inputs), eager, inputs)
    torch.save(model, pickled := io.BytesIO())
    assert b"fusedops" not in pickled.getvalue()
    assert_matches_eager(torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)(**inputs), eager, inputs)


def test_a_copy_has_its_own_weights(device, reports):
    eager = generator("llama", device)
    model = fusedops.optimize(copy.deepcopy(eager))
    twin, inputs = copy.deepcopy(model), prompts(eager)
    model.lm_head.weight.data.zero_()
    assert_same_generation(twin, eager, inputs)
    assert not reports and vars(twin).keys() == vars(copy.copy(model)).keys() == vars(eager).keys()
    assert_same_generation(fusedops.optimize(twin), eager, inputs)
    assert len(reports) == 3


def test_a_copy_of_a_model_with_accelerates_hook_has_its_own_weights():
    model = hooks.add_hook_to_module(fusedops.optimize(torch.nn.LayerNorm(16)), hooks.ModelHook())
    expected = model(x := torch.randn(3, 16))
    twin = copy.deepcopy(model)
    model.weight.data.zero_()
    torch.testing.assert_close(twin(x), expected)


def test_only_the_outermost_call_gets_a_modes_cuda_graphs(monkeypatch):
    """Their results do not outlive the next replay."""
    seen, compile_fx = [], compiler.compile_fx

    def note(module, inputs, config_patches):
        seen.append(config_patches.get("triton.cudagraphs", False))
        return compile_fx(module, inputs, config_patches)

    monkeypatch.setattr(compiler, "compile_fx", note)
    model = fusedops.optimize(generator("gpt2", "cpu", num_hidden_layers=1), mode="reduce-overhead")
    model.generate(**prompts(model), max_new_tokens=2)
    model(**prompts(model))
    assert seen == [False, False, False, True]


def test_a_replica_for_data_parallel_uses_its_own_weights():
    model = fusedops.optimize(torch.nn.Linear(4, 4))
    replica = model._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.eye(4), torch.ones(4)
    assert replica(torch.ones(4)).tolist() == [2.0] * 4


def test_it_moves_to_another_type(device, bert, reports):
    need_attention(device, torch.float32)
    (model, eager), inputs = bert, batch(device)
    model(**inputs)
    assert_matches_eager(model.half()(**inputs), eager.half(), inputs)
    assert [report.fused for report in reports] == [counts("bert")] * 2


def test_a_hook_that_is_added_later_runs(device, bert):
    inputs = batch(device)
    bert[0](**inputs)
    for each in bert:
        each.encoder.layer[0].intermediate.register_forward_hook(lambda _, args, y: y * 2)
    assert_matches_eager(bert[0](**inputs), bert[1], inputs)


def test_accelerates_wrappers_come_and_go(device, bert, reports):
    (model, eager), inputs = bert, batch(device)
    for first in (fusedops.optimize, fusedops.restore):
        first(model)
        hooks.add_hook_to_module(model, hooks.ModelHook())
        hooks.remove_hook_from_module(fusedops.optimize(model))
        assert_matches_eager(model(**inputs), eager, inputs)
    assert len(reports) == 2
    model.forward = convert_outputs_to_fp32(model.forward)  # as `prepare` does under mixed precision
    prepared = fusedops.optimize(model)
    assert_matches_eager(prepared(**inputs), eager, inputs)
    one = batch(device, rows=1)
    assert_matches_eager(fusedops.restore(prepared)(**one), eager, one)
    assert len(reports) == 2


def test_other_tracers_see_the_plain_model(device, bert, reports):
    need_attention(device, torch.float32)
    (model, eager), inputs = bert, batch(device)
    for traced in (
        torch.compile(model, backend="eager", fullgraph=True),
        torch.export.export(model, (), inputs).module(),
    ):
        assert_matches_eager(traced(**inputs), eager, inputs)
    assert not reports and fusedops.explain(model, **inputs).fused == counts("bert")


def test_torch_func_sees_the_plain_model(reports):
    model, x = fusedops.optimize(torch.nn.LayerNorm(16)), torch.randn(3, 16)
    expected = torch.func.jacrev(lambda row: torch.nn.functional.layer_norm(row, [16]))(x[0])
    torch.testing.assert_close(torch.func.vmap(torch.func.jacrev(model))(x)[0], expected)
    assert not reports


@pytest.mark.inductor
@pytest.mark.slow
def test_under_ddp_the_graph_stays_whole(reports):
    eager, inputs = labelled("llama", "cpu", sizes={"intermediate_size": 4096})
    model = fusedops.optimize(copy.deepcopy(eager))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2)
        assert_trains_like_eager(step(wrapped, model, inputs), eager, inputs)
    finally:
        torch.distributed.destroy_process_group()
    assert [report.fused["attention"] for report in reports] == [LAYERS]


def test_the_children_of_a_container(device, reports):
    models = fusedops.optimize(torch.nn.ModuleDict({"a": torch.nn.ModuleList([torch.nn.LayerNorm(16, device=device)])}))
    x = torch.randn(3, 16, device=device)
    torch.testing.assert_close(models["a"][0](x), torch.nn.functional.layer_norm(x, [16]))
    assert [report.fused["norm"] for report in reports] == [1]


@torch.no_grad()
def test_a_part_that_feeds_another_stays_padded(device, reports):
    eager = generator("t5", device)
    model, inputs = fusedops.optimize(copy.deepcopy(eager), skip_padding=True), batch(device)
    assert_matches_eager(model.get_encoder()(**inputs), eager.get_encoder(), inputs)
    eager = generator("llama", device)
    model = fusedops.optimize(copy.deepcopy(eager), skip_padding=True)
    assert_same_generation(model, eager, inputs, use_cache=False, logits_to_keep=0)  # padded on the right too
    assert not any(report.packed for report in reports)
    model(**inputs)
    assert reports[-1].packed == LAYERS


@torch.no_grad()
def test_a_reader_behind_a_graph_break_sees_the_padding(device):
    class Mean(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = build("bert", device)

        def forward(self, **inputs):
            for _ in range(1):  # a break in a loop leaves this frame eager, and the model's forward a whole graph
                torch._dynamo.graph_break()
                hidden = self.inner(**inputs).last_hidden_state
            return hidden.mean(1)

    model, inputs = Mean(), batch(device)
    expected = model(**inputs)
    with pytest.warns(UserWarning, match="computes the padding in Mean"):
        torch.testing.assert_close(
            fusedops.optimize(model, skip_padding=True)(**inputs), expected, atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize(
    ("thing", "options", "error", "message"),
    [
        (torch.sin, {}, TypeError, "takes a torch.nn.Module.* not a builtin_function"),
        ("gpt2", {}, TypeError, "not a str"),
        (torch.nn.ReLU(), {"skip_pading": True}, ValueError, "skip_pading"),
    ],
)
def test_bad_arguments_are_named(thing, options, error, message):
    with pytest.raises(error, match=message):
        fusedops.optimize(thing, **options)


def test_a_compiled_model_is_refused():
    with pytest.raises(TypeError, match=r"before torch\.compile"):
        fusedops.optimize(torch.compile(torch.nn.Linear(2, 2)))


@pytest.mark.parametrize(
    ("is_terminal", "quiet", "shows"), [(True, 0.01, True), (True, 600, False), (False, 0.01, False)]
)
def test_a_long_compile_shows_on_a_terminal(monkeypatch, capsys, is_terminal, quiet, shows):
    monkeypatch.setattr(compiler, "QUIET_SECONDS", quiet)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    compile_fx = compiler.compile_fx
    monkeypatch.setattr(compiler, "compile_fx", lambda *args, **kwargs: time.sleep(0.5) or compile_fx(*args, **kwargs))
    model = fusedops.optimize(torch.nn.LayerNorm(16))
    for _ in range(2):
        model(torch.randn(3, 16))
    assert capsys.readouterr().err.count("fusedops: compiling LayerNorm") == shows


def test_a_plain_module_needs_no_other_library():
    program = (
        "import sys, torch, fusedops; fusedops.optimize(torch.nn.ReLU()); assert 'transformers' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

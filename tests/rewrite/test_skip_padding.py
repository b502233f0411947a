from pathlib import Path

import pytest
import sentence_transformers
import torch
import torch.nn.functional as F
import transformers as hf
from torch._dynamo.utils import counters

import fusedops
from fusedops.patterns.graph.layout import same_layout
from sweep.errors import tensors_in
from tests.accuracy import assert_accurate
from tests.rewrite.harness import Rewritten
from tests.rewrite.models import EAGER_ONLY, LAYERS, batch, build, exact_twin, inputs_for
from tests.rewrite.test_export import reloaded
from tests.tensors import need_attention

NAMES = ["bert", "roberta", "distilbert", "mpnet", "modernbert", "gpt2", "llama", "qwen3", "mistral", "t5"]
MORE_NAMES = ["gemma2", "phi3", "gpt_neox", "gptj"]
ON = {"skip_padding": True}


def ragged(device, rows=5, length=37):
    """Right padding, left padding, holes, a wholly padded sample, and one with no padding."""
    inputs = batch(device, rows, length)
    mask = inputs["attention_mask"]
    mask[2:3, length // 4 : length // 2] = 0
    mask[3:4], mask[4:] = 0, 1
    return inputs


def encoder(name, device, dtype=torch.float32, **options):
    need_attention(device, dtype)
    model = build(name, device, dtype, **options)
    return model.encoder if name == "t5" else model


def kept_rows(real):
    kept = real.clone()
    kept[:, 0] = True
    kept[:, :-1] |= real[:, 1:]
    return kept


def assert_matches_where_real(actual, model, inputs, compared=None):
    """Each tensor with a row a token has eager's shape, eager's values at `compared`, and zeros where skipped."""
    real = inputs["attention_mask"].bool()
    compared = real if compared is None else compared
    twin = exact_twin(model)
    twin.set_attn_implementation("sdpa" if twin._supports_sdpa else "eager")
    with torch.autocast(model.device.type, enabled=False):
        exact = twin(**inputs)
    results = ([x for x in tensors_in(each) if x.dim() > 2] for each in (actual, model(**inputs), exact))
    for ours, eager, truth in zip(*results, strict=True):
        assert ours.shape == eager.shape and same_layout(ours, eager)
        ours, eager, truth = (x.transpose(1, 2) if x.dim() == 4 else x for x in (ours, eager, truth))
        last = slice(-ours.shape[1], None)  # a sliding window's cache
        assert_accurate(*(x[compared[:, last]] for x in (ours, eager, truth)))
        assert not ours[~kept_rows(real)[:, last]].any()


def packing(model, **settings):
    backend = Rewritten(**ON)
    return torch.compile(model, backend=backend, fullgraph=True, **settings), backend


def padded_products(backend, tokens):
    products = [call for op in ("linear", "addmm", "_linear", "_sibling_linear") for call in backend.calls(op)]
    inputs = [call.args[1 if "addmm" in str(call.target) else 0].meta["val"] for call in products]
    return [x for x in inputs if isinstance(x.numel(), int) and x.shape[:-1].numel() == tokens]


@pytest.mark.slow_unless("-(bert|modernbert|gpt2|qwen3|mpnet)-fp32|mistral-autocast")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "autocast"])
@pytest.mark.parametrize("name", NAMES + MORE_NAMES)
def test_family(device, name, precision):
    model = encoder(name, device, torch.bfloat16 if precision == "bf16" else torch.float32)
    compiled, backend = packing(model)
    inputs = ragged(device) | {"output_hidden_states": True}
    model(**inputs)  # transformers installs its hooks for that on the first call, which cannot be traced
    with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        output = compiled(**inputs)
        assert backend.report.packed == LAYERS, str(backend.report)
        # Under a finite fill a padded row with no key differs, so only sdpa's are compared beyond the real ones.
        real = inputs["attention_mask"].bool()
        assert_matches_where_real(output, model, inputs, real if name in [*EAGER_ONLY, "t5"] else kept_rows(real))
    assert not padded_products(backend, real.numel())


@pytest.mark.slow_unless("-bert|t5")
@pytest.mark.parametrize("name", ["bert", "modernbert", "gpt2", "mistral", "t5"])
def test_attention_that_is_written_out(device, name):
    model = encoder(name, device, torch.bfloat16, attn_implementation="eager")
    compiled, backend = packing(model)
    inputs = ragged(device)
    assert_matches_where_real(compiled(**inputs), model, inputs)
    assert backend.report.packed == LAYERS, str(backend.report)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "modernbert", "gpt2", "qwen3", "t5"])
def test_one_compile_serves_every_mask_and_shape(device, name, reports):
    model = encoder(name, device)
    backend = "fusedops" if name in ("bert", "qwen3") else Rewritten(**ON)  # Inductor takes long over each
    compiled = torch.compile(model, backend=backend, options=ON, dynamic=True, fullgraph=True)
    compiled(**ragged(device))
    nothing = batch(device, 2, 6)
    nothing["attention_mask"].zero_()
    with torch.compiler.set_stance("fail_on_recompile"):
        for inputs in (ragged(device, 6, 300), batch(device, 3, 129, padded=False), ragged(device, 2, 5), nothing):
            assert_matches_where_real(compiled(**inputs), model, inputs)
    assert {report.packed for report in reports} == {LAYERS}


@pytest.mark.parametrize("mask", [[1] * 9, [0, 0, 0, 1, 1, 0, 1, 0, 0], [0] * 9])
def test_a_batch_of_one(device, mask):
    model = encoder("mistral", device)
    compiled, backend = packing(model)
    inputs = batch(device, 1, 9) | {"attention_mask": torch.tensor([mask], device=device)}
    assert_matches_where_real(compiled(**inputs), model, inputs)
    assert backend.report.packed == LAYERS, str(backend.report)


def test_the_work_follows_the_real_tokens():
    model, inputs = encoder("distilbert", "cpu"), ragged("cpu")
    compiled, _ = packing(model)
    compiled(**inputs)
    flops = []
    for mask in (torch.ones_like(inputs["attention_mask"]), inputs["attention_mask"]):
        with torch.profiler.profile(with_flops=True) as profile:
            compiled(**inputs | {"attention_mask": mask})
        flops.append(sum(event.flops for event in profile.events() if event.name == "aten::addmm"))
    assert flops[1] / flops[0] == pytest.approx(kept_rows(mask.bool()).float().mean().item())


HEADS = [
    ("bert", hf.AutoModelForSequenceClassification, "logits"),
    ("bert", hf.AutoModelForMaskedLM, "loss"),
    ("bert", hf.AutoModel, "pooler_output"),
    ("roberta", hf.AutoModelForSequenceClassification, "logits"),
    ("modernbert", hf.AutoModelForTokenClassification, "loss"),
    ("gpt2", hf.AutoModelForSequenceClassification, "logits"),
    ("gpt2", hf.AutoModelForCausalLM, "loss"),
    ("llama", hf.AutoModelForCausalLM, "loss"),
    ("t5", hf.AutoModelForSeq2SeqLM, "logits"),
]


@pytest.mark.parametrize(("name", "auto", "result"), HEADS)
def test_pooled_outputs_logits_and_losses_are_unchanged(device, name, auto, result):
    need_attention(device, torch.float32)
    model = build(name, device, auto=auto)
    model.loss_type = model.loss_type or "ForCausalLM"  # GPT-2 has none, and says so in a way that breaks the graph
    inputs = inputs_for(model) | {"use_cache": False}
    padded = inputs["attention_mask"] == 0
    inputs["input_ids"] = inputs["input_ids"].masked_fill(padded, model.config.pad_token_id)
    if result == "loss":
        inputs["labels"] = (inputs["input_ids"] % 2).masked_fill(padded, -100)
    compiled, backend = packing(model)
    actual = compiled(**inputs)[result]
    assert backend.report.packed == LAYERS, str(backend.report)
    exact = exact_twin(model)(**inputs)
    if auto is hf.AutoModelForCausalLM:  # its own loss narrows the logits to fp32
        exact.loss = F.cross_entropy(exact.logits[:, :-1].mT, inputs["labels"][:, 1:])
    assert_accurate(actual, model(**inputs)[result], exact[result])


def test_a_loss_that_reads_an_average_of_padded_rows_gets_it(device):
    """Under a finite fill, the row before a left-padded sample's first token takes the mean of all its values."""
    need_attention(device, torch.float32)
    model, inputs = build("llama", device, auto=hf.AutoModelForCausalLM, attn_implementation="eager"), batch(device)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    compiled, backend = packing(model)
    torch.testing.assert_close(compiled(**inputs).loss, model(**inputs).loss)
    assert backend.report.packed == LAYERS, str(backend.report)


@pytest.mark.slow
@pytest.mark.hub
def test_enable_with_sentence_transformers(device, reports):
    model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=device)
    texts = ["Short.", "A text that is a good deal longer than the others in this batch.", "One of middling length."]
    expected = model.encode(texts, convert_to_tensor=True)
    try:
        fusedops.enable(skip_padding=True)
        model.compile()
        torch.testing.assert_close(model.encode(texts, convert_to_tensor=True), expected)
    finally:
        fusedops.disable()
    assert sum(report.packed for report in reports) == 6


@pytest.mark.slow
def test_reduce_overhead_is_right_and_the_report_says_what_it_does(device):
    model, options = encoder("bert", device, torch.float16), ON | {"mode": "reduce-overhead"}
    compiled = torch.compile(model, backend="fusedops", options=options)
    counters.clear()
    for turn in range(5):
        inputs = ragged(device)
        inputs["attention_mask"][0, turn + 2 :] = 0
        assert_matches_where_real(compiled(**inputs), model, inputs)
    assert "CUDA graphs: 0 of the model's 1 graphs" in str(fusedops.explain(model, **inputs, options=options))
    assert device == "cpu" or counters["inductor"]["cudagraph_skips"] == 1


@pytest.mark.gpu
def test_one_read_from_the_gpu():
    model, inputs = encoder("modernbert", "cuda", torch.float16), ragged("cuda")
    compiled = torch.compile(model, backend="fusedops", options=ON)
    compiled(**inputs)
    with torch.profiler.profile() as profile:
        compiled(**inputs)
    assert sum(event.name == "aten::_local_scalar_dense" for event in profile.events()) == 1


def test_an_exported_program(device):
    model, sizes = encoder("bert", device), {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, (), ragged(device), dynamic_shapes=dict.fromkeys(batch(device), sizes))
    inputs = ragged(device, 6, 50)
    assert_matches_where_real(reloaded(fusedops.rewrite(program, **ON)).module()(**inputs), model, inputs)


def test_the_manuals_upgrade_of_a_program_with_no_range_for_its_rows(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/deploy.md").read_text(encoding="utf-8")
    [upgrade] = (block for block in manual.split("```") if "old.pt2" in block)
    model, inputs = encoder("bert", "cpu"), ragged("cpu")
    program = fusedops.rewrite(torch.export.export(model, (), inputs), **ON)
    program.range_constraints.clear()
    monkeypatch.chdir(tmp_path)
    torch.export.save(program, "old.pt2")
    exec(upgrade.removeprefix("python"), {})
    assert_matches_where_real(torch.export.load("new.pt2").module()(**inputs), model, inputs)

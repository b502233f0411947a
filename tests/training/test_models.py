"""Every listed family trains fused, with eager's gradients."""

import peft
import pytest
import torch
import transformers as hf

from tests.rewrite.harness import Rewritten
from tests.rewrite.models import EAGER_ONLY, FAMILIES, LAYERS, counts
from tests.tensors import need_attention
from tests.training.harness import HEADS, assert_trains_like_eager, labelled, step

PRECISIONS = {
    "fp32": (torch.float32, None),
    "bf16": (torch.bfloat16, None),
    "autocast": (torch.float32, torch.bfloat16),
}
CASES = [(name, "eager" if name in EAGER_ONLY else "sdpa", "fp32") for name in FAMILIES]
CASES += [(name, "eager", "fp32") for name in ("bert", "llama", "gemma2", "t5")]
CASES += [(name, "sdpa", each) for name in ("bert", "gpt2", "llama", "qwen3") for each in ("bf16", "autocast")]


@pytest.fixture(autouse=True)
def runs_every_type(device):
    need_attention(device, torch.bfloat16)


def with_head(name):
    """A masked-language head has a GELU and a norm of its own."""
    extra = HEADS.get(name) is hf.AutoModelForMaskedLM
    return {family: count + (extra and family in ("norm", "linear")) for family, count in counts(name).items()}


def check(model, inputs, wanted, autocast=None, function=None, dynamic=False, **options):
    backend = Rewritten(**options)
    compiled = torch.compile(function or model, backend=backend, fullgraph=True, dynamic=dynamic)
    actual = step(compiled, model, inputs, autocast)
    assert (backend.report.fused, backend.report.skipped) == (wanted, []), str(backend.report)
    assert_trains_like_eager(actual, model, inputs, autocast)
    return backend


@pytest.mark.slow_unless("-(bert-sdpa-autocast|llama-(sdpa-bf16|eager-fp32)|t5-sdpa|modernbert)")
@pytest.mark.parametrize(("name", "attention", "precision"), CASES)
def test_family(device, name, attention, precision):
    dtype, autocast = PRECISIONS[precision]
    check(*labelled(name, device, dtype, attn_implementation=attention), with_head(name), autocast)


@pytest.mark.slow_unless("bert|gpt2")
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "t5"])
def test_a_function_that_returns_only_the_loss_never_makes_the_logits(device, name):
    model, inputs = labelled(name, device)
    wanted = with_head(name) | {"linear": with_head(name)["linear"] + 1}
    backend = check(model, inputs, wanted, function=lambda **inputs: model(**inputs).loss, dynamic=name == "llama")
    assert backend.calls("linear_cross_entropy") and not backend.calls("cross_entropy_loss")


@pytest.mark.slow_unless("-bert|llama")
@pytest.mark.parametrize("name", ["bert", "mpnet", "modernbert", "gpt2", "llama", "t5"])
def test_skip_padding(device, name):
    backend = check(*labelled(name, device), with_head(name), skip_padding=True)
    assert backend.report.packed == LAYERS


def test_skip_padding_on_long_sequences_under_a_window(device):
    model, _ = labelled("mistral", device, torch.bfloat16)
    ids = torch.randint(100, (3, 300), device=device)
    mask = torch.arange(300, device=device) < torch.tensor([[300], [131], [200]], device=device)
    inputs = {
        "input_ids": ids,
        "attention_mask": mask.long(),
        "labels": ids.masked_fill(~mask, -100),
        "use_cache": False,
    }
    assert check(model, inputs, with_head("mistral"), skip_padding=True).report.packed == LAYERS


@pytest.mark.slow_unless("llama")
@pytest.mark.parametrize(("name", "only_the_loss"), [("bert", False), ("llama", True)])
def test_padding_whose_labels_count_is_computed(device, name, only_the_loss):
    model, inputs = labelled(name, device)
    inputs["labels"] = inputs["input_ids"]
    wanted = with_head(name) | {"linear": with_head(name)["linear"] + only_the_loss}
    function = (lambda **inputs: model(**inputs).loss) if only_the_loss else None
    assert check(model, inputs, wanted, function=function, dynamic=True, skip_padding=True).report.packed == LAYERS


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_plain_products_are_ours_on_hopper(device, name, monkeypatch):
    monkeypatch.setattr("fusedops.patterns.linear.plain.runs_on_hopper", lambda _: True)
    model, inputs = labelled(name, device)
    backend = Rewritten(skip_padding=True)
    assert_trains_like_eager(step(torch.compile(model, backend=backend), model, inputs), model, inputs)
    assert len(backend.calls("linear") + backend.calls("addmm")) == 1  # the head, whose 100 outputs are not aligned


@pytest.mark.parametrize(("device", "name"), [("cpu", "bert"), ("cpu", "gpt2")])
def test_plain_products_are_ours_where_the_cpus_library_is_slow(device, name, monkeypatch):
    monkeypatch.setattr("fusedops._native.cpu_takes_long_products", lambda: True)
    monkeypatch.setattr("fusedops.patterns.linear.plain.LARGE_WEIGHT", 0)
    model, inputs = labelled(name, device)
    backend = Rewritten()
    assert_trains_like_eager(step(torch.compile(model, backend=backend), model, inputs), model, inputs)
    assert not backend.calls("linear") + backend.calls("addmm")


def test_an_attention_that_stays_padded_beside_packed_ones_keeps_its_gradients(device):
    model, inputs = labelled("t5", device, attn_implementation="eager")
    inputs["decoder_attention_mask"] = (torch.arange(9, device=device) > 2).long().repeat(4, 1)
    backend = Rewritten(skip_padding=True)
    actual = step(torch.compile(model, backend=backend), model, inputs)
    assert backend.report.packed == LAYERS
    torch.testing.assert_close(actual, step(model, model, inputs), rtol=1e-3, atol=1e-4)


def test_a_loss_that_reads_a_row_with_no_key_keeps_its_gradients(device):
    model, inputs = labelled("llama", device, attn_implementation="eager")
    backend = Rewritten(skip_padding=True)
    assert_trains_like_eager(step(torch.compile(model, backend=backend), model, inputs), model, inputs)
    assert backend.report.packed == LAYERS


@pytest.mark.slow
def test_one_kv_head_with_skip_padding(device, reports):
    model, inputs = labelled("llama", device, sizes={"num_key_value_heads": 1})
    compiled = torch.compile(model, backend="fusedops", options={"skip_padding": True})
    assert_trains_like_eager(step(compiled, model, inputs), model, inputs)
    assert [report.packed for report in reports] == [LAYERS]


@pytest.mark.parametrize(("name", "autocast"), [("bert", torch.bfloat16), ("llama", None)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, name, autocast, reentrant):
    model, inputs = labelled(name, device)
    for module in model.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    backend = Rewritten()
    actual = step(torch.compile(model, backend=backend), model, inputs, autocast)
    assert backend.report.fused == with_head(name), str(backend.report)
    assert_trains_like_eager(actual, model, inputs, autocast)


@pytest.mark.slow_unless("all-linear")
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear"])
def test_lora(device, targets):
    model, inputs = labelled("llama", device)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    check(model, inputs, counts("llama"))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_documents_packed_by_position(device, attention):
    model, _ = labelled("llama", device, attn_implementation=attention)
    positions = torch.cat([torch.arange(length, device=device) for length in [150, 1, 40, 130]])[None]
    ids = torch.randint(100, positions.shape, device=device)
    check(model, {"input_ids": ids, "position_ids": positions, "labels": ids, "use_cache": False}, counts("llama"))


@pytest.mark.slow_unless("True-bert-sdpa|False-gpt2")
@pytest.mark.parametrize(
    ("name", "attention"), [("bert", "sdpa"), ("bert", "eager"), ("gpt2", "sdpa"), ("t5", "eager")]
)
@pytest.mark.parametrize("skip_padding", [False, True])
def test_dropout_is_fused_and_the_gradient_is_that_of_the_same_masks(device, name, attention, skip_padding):
    model, inputs = labelled(name, device, attn_implementation=attention)
    backend = Rewritten(skip_padding=skip_padding)
    compiled = torch.compile(model.train(), backend=backend, fullgraph=True)

    def seeded_step(seed=3):
        torch.manual_seed(seed)
        return step(compiled, model, inputs)

    found = seeded_step()
    assert backend.report.fused == with_head(name) and len(backend.calls("randint")) == 1
    assert len(backend.calls("dropout")) == {"bert": 1, "gpt2": 1, "t5": 4 + 2 * LAYERS}[name]
    assert seeded_step()["loss"] == found["loss"] != seeded_step(4)["loss"]

    # Along the gradient, the loss must change by its squared length.
    squares = sum(x.square().sum() for key, x in found.items() if key != "loss")
    losses = []
    for distance in (1e-3, -2e-3):
        for key, parameter in model.named_parameters():
            parameter.data += distance / squares * found.get(key, 0)
        losses.append(seeded_step()["loss"].item())
    assert losses[0] - losses[1] == pytest.approx(2e-3, rel=0.01)

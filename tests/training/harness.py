"""One step of a small model: its loss and every gradient, beside eager's."""

import copy

import torch
import transformers as hf

from tests.rewrite.models import build, inputs_for

HEADS = dict.fromkeys(["bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "modernbert"], hf.AutoModelForMaskedLM)
HEADS |= {"vit": hf.AutoModelForImageClassification, "t5": hf.AutoModelForSeq2SeqLM}
HEADS |= {"whisper": hf.AutoModelForSpeechSeq2Seq}


def labelled(name, device, dtype=torch.float32, **options):
    """In eval mode, which turns dropout off and leaves the gradients on."""
    model = build(name, device, dtype, HEADS.get(name, hf.AutoModelForCausalLM), **options)
    model.loss_type = model.loss_type or "ForCausalLM"  # GPT-2 has none, and its warning about that breaks the graph
    inputs = inputs_for(model)
    if name == "vit":
        labels = torch.tensor([0, 1, 1, 0], device=device)
    elif "decoder_input_ids" in inputs:
        labels = inputs["decoder_input_ids"].clone()
    else:
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    return model, inputs | {"labels": labels} | ({"use_cache": False} if hasattr(model.config, "use_cache") else {})


def step(run, model, inputs, autocast=None):
    model.zero_grad()
    with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
        output = run(**inputs)
    loss = output if torch.is_tensor(output) else output.loss
    loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_trains_like_eager(actual, model, inputs, autocast=None):
    """A gradient that is truly zero, as a key bias's is, is all noise. So the rounding step is the largest one's."""
    eager = step(model, model, inputs, autocast)
    narrow = autocast or model.dtype
    twin = copy.deepcopy(model).to(torch.float64 if narrow == torch.float32 else torch.float32)
    wide = {name: x.to(twin.dtype) if torch.is_tensor(x) and x.is_floating_point() else x for name, x in inputs.items()}
    exact = step(twin, twin, wide)
    assert actual.keys() == eager.keys()
    if not exact["loss"].isfinite():  # in fp64, transformers' eager attention gives NaN for a row with no key
        torch.testing.assert_close(actual, eager)
        return
    # transformers takes the loss in fp32 whatever the model's type, so the exact one has a rounding step of its own.
    for names, steps in ((["loss"], 2 if narrow == torch.float32 else 1), (exact.keys() - {"loss"}, 1)):
        rounding = steps * torch.finfo(narrow).eps * max(exact[name].abs().max() for name in names)
        for name in names:
            ours, theirs = ((each[name] - exact[name]).square().mean().sqrt() for each in (actual, eager))
            assert actual[name].dtype == eager[name].dtype and ours <= 2 * theirs + rounding, (name, ours, theirs)

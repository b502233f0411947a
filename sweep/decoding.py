"""One architecture: generate with transformers' loop and with ours, and compare."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import transformers as hf
from torch import Tensor
from torch.fx import GraphModule
from transformers.models.auto import modeling_auto

import fusedops
from sweep import tiny
from sweep.errors import tensors_in, worst_error
from sweep.inputs import guesses
from sweep.trial import TOLERANCE, Outcome, first_line

HEADS = {
    hf.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    hf.AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    hf.AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    hf.AutoModelForSpeechSeq2Seq: modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
}
ARCHITECTURES = {name: head for head, names in HEADS.items() for name in names}
SETTINGS = {"max_new_tokens": 12, "do_sample": False, "num_beams": 1, "eos_token_id": None, "forced_eos_token_id": None}


def _rewritten(module: GraphModule, _inputs: object, config_patches: dict[str, Any]) -> Callable[..., Any]:
    config_patches["pre_grad_custom_pass"](module.graph)
    module.recompile()
    return module.forward


@contextmanager
def without_inductor() -> Iterator[None]:
    """`optimize` then runs each rewritten graph as it is, which is far quicker to make."""
    with mock.patch("fusedops.compiler.compile_fx", _rewritten):
        yield


def _generate(model: Any, inputs: dict[str, Tensor]) -> list[Tensor]:
    """Each step's logits, and the cache."""
    output = model.generate(**inputs, **SETTINGS, return_dict_in_generate=True, output_logits=True)
    return [x for x in tensors_in(output) if x.is_floating_point() and x.numel()]


def _runnable(architecture: str) -> tuple[Any, dict[str, Tensor]]:
    problems: list[Exception] = []
    for config in tiny.configs(architecture):
        try:
            model = tiny.build(config, ARCHITECTURES[architecture])
        except Exception as error:
            problems.append(error)
            continue
        if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
            model.generation_config.decoder_start_token_id = 0
        for inputs in guesses(model):
            inputs.pop("decoder_input_ids", None)
            if "attention_mask" in inputs:  # a prompt is padded on the left alone
                inputs["attention_mask"] = inputs["attention_mask"].cummax(1).values
            try:
                _generate(copy.deepcopy(model), inputs)
                return model, inputs
            except Exception as error:
                problems.append(error)
    raise problems[0] if problems else ValueError("its inputs are of no known kind")


def run(architecture: str) -> Outcome:
    """The note says why transformers' loop ran, if it did."""
    torch.manual_seed(0)
    try:
        model, inputs = _runnable(architecture)
    except Exception as error:
        return Outcome(architecture, "not built", first_line(error))
    expected = _generate(copy.deepcopy(model), inputs)
    try:
        with without_inductor(), mock.patch("fusedops.hf.generation._log") as log:
            worst = worst_error(_generate(fusedops.optimize(model), inputs), expected)
    except Exception as error:
        return Outcome(architecture, "failed", first_line(error))
    note = log.info.call_args.args[-1] if log.info.called else ""
    return Outcome(architecture, "right" if worst <= TOLERANCE else "wrong", note, error=worst)

"""Whole models with no compile: `attn_implementation="fusedops"` beside their default attention."""

from collections.abc import Iterator, Sequence

import torch
import transformers as hf

import fusedops.hf
from benchmarks import contender, gradients
from benchmarks.models import DECODING_ROUNDS, FP32_ERROR
from benchmarks.result import Result
from benchmarks.workloads import ALL, Workload
from fusedops.cli.measure import ROUNDS, median_of_turns


def run(names: Sequence[str], device: torch.device) -> Iterator[Result]:
    """It leaves out a model that has no attention interface, and a workload that differs only in its compiled cache."""
    hf.logging.set_verbosity_error()
    for name in names:
        has_interface = getattr(ALL[name].model(torch.device("meta")), "_can_set_attn_implementation", None)
        if ALL[name].cache_length is None and has_interface and has_interface():
            yield _measure(name, ALL[name], device)
            torch.cuda.empty_cache()


def _measure(name: str, workload: Workload, device: torch.device) -> Result:
    timers, errors = {}, {}
    for label, attention in {"default": None, "fusedops": fusedops.hf.NAME}.items():
        model, inputs = workload.model(device, attention), workload.inputs(device)
        step = contender.make_step(workload, contender.SETTINGS["eager"], model, inputs)
        timers[label] = contender.timers_for(workload, step, model)[0]
        if workload.job == "train":
            errors[label] = contender.check_training(step, model, inputs)["error"]
            continue
        result = step(return_dict_in_generate=True, output_logits=True) if workload.job == "decode" else step()
        inputs = workload.requests(device)[-1] if workload.job == "stream" else inputs
        errors[label] = contender.error_of(workload, model, inputs, result)
    times = median_of_turns(timers, ROUNDS if workload.job == "encode" else DECODING_ROUNDS)
    floor = gradients.BF16_STEP if workload.job == "train" else FP32_ERROR
    return Result("uncompiled", name, "ms", times, errors, 2 * errors["default"] + floor)

"""One workload under one setting, in a process of its own: settings compile side by side and share no state."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf

from benchmarks.workloads import ALL, NEW_TOKENS, Workload
from fusedops.cli.measure import relative_error, round_milliseconds

CHECKED_SAMPLES = 2


@dataclass(frozen=True)
class Setting:
    backend: str | None = "inductor"
    mode: str = "default"
    attention: str | None = None


SETTINGS = {
    "eager": Setting(backend=None),
    "inductor": Setting(),
    "reduce-overhead": Setting(mode="reduce-overhead"),
    "max-autotune": Setting(mode="max-autotune"),
    "flex": Setting(attention="flex_attention"),
    "fusedops": Setting("fusedops"),
    "fusedops-reduce-overhead": Setting("fusedops", "reduce-overhead"),
}

_step: Callable[[], Any]
_device: torch.device
_steps_a_call: int


def prepare(name: str, setting: str, device: torch.device, threads: int) -> dict[str, float]:
    """Compiles and warms up. Returns the first call's seconds, and the error against eager in fp32."""
    global _step, _device, _steps_a_call
    torch.set_num_threads(threads)
    hf.logging.set_verbosity_error()
    workload = ALL[name]
    model, inputs = workload.model(device, SETTINGS[setting].attention), workload.inputs(device)
    _step, _device = _make_step(workload, SETTINGS[setting], model, inputs), device
    _steps_a_call = NEW_TOKENS if workload.job == "decode" else 1

    start = time.perf_counter()
    _step()
    first_call = time.perf_counter() - start
    _step()
    error = _error(workload, model, inputs, _step())
    torch.cuda.empty_cache()
    return {"first_call_seconds": first_call, "error": error}


def time_round() -> float:
    return round_milliseconds(_step, _device) / _steps_a_call


def _make_step(workload: Workload, setting: Setting, model: Any, inputs: dict[str, Any]) -> Callable[[], Any]:
    if workload.job == "decode":
        options: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
        if setting.backend:
            config = hf.CompileConfig(backend=setting.backend, mode=setting.mode)
            options |= {"cache_implementation": "static", "compile_config": config}
        return lambda: model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)

    run = torch.compile(model, backend=setting.backend, mode=setting.mode) if setting.backend else model
    if workload.job == "encode":
        return torch.no_grad()(lambda: run(**inputs)[0])

    def train() -> Any:
        model.zero_grad()
        with torch.autocast(model.device.type, torch.bfloat16, enabled=workload.dtype == torch.float32):
            loss = run(**inputs).loss
        loss.backward()
        return loss.detach()

    return train


@torch.no_grad()
def _error(workload: Workload, model: Any, inputs: dict[str, Any], result: Any) -> float:
    """Of the loss; of the last token's logits, for the same prefix; or of the first samples' real tokens."""
    exact = copy.deepcopy(model).float()
    exact.set_attn_implementation("sdpa")
    if workload.job == "train":
        return relative_error(result, exact(**inputs).loss)
    if workload.job == "decode":
        logits = exact(result.sequences[:CHECKED_SAMPLES, :-1], logits_to_keep=1).logits[:, 0]
        return relative_error(result.logits[-1][:CHECKED_SAMPLES], logits)
    few = {
        name: x[:CHECKED_SAMPLES].float() if x.is_floating_point() else x[:CHECKED_SAMPLES]
        for name, x in inputs.items()
    }
    real = few["attention_mask"].bool() if "attention_mask" in few else ...
    return relative_error(result[:CHECKED_SAMPLES][real], exact(**few)[0][real])

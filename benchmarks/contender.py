"""One workload under one setting, in a process of its own: settings compile side by side and share no state."""

import copy
import os
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch._inductor import config as inductor_config

import fusedops
from benchmarks import gradients, runtimes
from benchmarks.timing import gpu_milliseconds, gpu_milliseconds_a_token
from benchmarks.turns import card_to_itself
from benchmarks.workloads import NEW_TOKENS, REQUESTS, Workload
from fusedops.cli.measure import first_token_milliseconds, relative_error, round_milliseconds, token_milliseconds
from fusedops.internals.huggingface import compile_on_every_device

CHECKED_SAMPLES = 2
SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}


@dataclass(frozen=True)
class Setting:
    backend: str | None = "inductor"
    mode: str = "default"
    attention: str | None = None
    skip_padding: bool = False
    freezing: bool = False
    loss_only: bool = False  # in training, the compiled function returns no logits
    optimize: bool = False  # through `fusedops.optimize`, and for decoding a plain `generate()`
    liger: bool = False  # with its kernels for Llama, if it is installed
    runtime: Callable[..., Callable[[], Any]] | None = None  # another library's, instead of torch


SETTINGS = {
    "eager": Setting(backend=None),
    "inductor": Setting(),
    "reduce-overhead": Setting(mode="reduce-overhead"),
    "max-autotune": Setting(mode="max-autotune"),
    "flex": Setting(attention="flex_attention"),
    "flex-reduce-overhead": Setting(mode="reduce-overhead", attention="flex_attention"),
    "freezing": Setting(freezing=True),
    "inductor-loss-only": Setting(loss_only=True),
    "liger": Setting(backend=None, liger=True),
    "fusedops": Setting("fusedops"),
    "fusedops-freezing": Setting("fusedops", freezing=True),
    "fusedops-loss-only": Setting("fusedops", loss_only=True),
    "fusedops-optimize": Setting("fusedops", optimize=True),
    "fusedops-optimize-skip-padding": Setting("fusedops", skip_padding=True, optimize=True),
    "fusedops-reduce-overhead": Setting("fusedops", "reduce-overhead"),
    "fusedops-skip-padding": Setting("fusedops", skip_padding=True),
    "onnxruntime": Setting(runtime=runtimes.onnxruntime_step),
    "openvino": Setting(runtime=runtimes.openvino_step),
}

_timer: Callable[[], float]
_gpu_timer: Callable[[], float] | None
_first_token_timer: Callable[[], float] | None


def prepare(
    name: str, setting: str, workload: Workload, device: torch.device, threads: int, folder: str
) -> dict[str, Any]:
    """Compiles with empty caches, in a folder that the contenders share.

    Returns the first call's seconds, the error against eager in fp32, and more.
    """
    global _timer, _gpu_timer, _first_token_timer
    model, inputs = _set_up(name, setting, workload, device, threads, folder)
    step = make_step(workload, SETTINGS[setting], model, inputs)
    _first_token_timer = partial(first_token_milliseconds, step) if workload.job == "decode" else None
    _timer, _gpu_timer = timers_for(workload, step, model)
    if device.type != "cuda" or (workload.job == "decode" and not SETTINGS[setting].backend):  # too many events
        _gpu_timer = None
    if workload.job == "stream":
        inputs = workload.requests(device)[-1]

    with card_to_itself(f"{folder}/lock") if workload.job == "train" else nullcontext():
        start = time.perf_counter()
        step()
        first_call = time.perf_counter() - start
        step()
        facts = {"peak_gb": _peak_gb(step, device)} if workload.job == "train" else {"first_call_seconds": first_call}
        result = step(return_dict_in_generate=True, output_logits=True) if workload.job == "decode" else step()
        _release(model)
    with card_to_itself(f"{folder}/lock"):  # for the copy in fp32
        if workload.job == "train":
            facts |= check_training(step, model, inputs)
        else:
            facts["error"] = error_of(workload, model, inputs, result)
        _release(model)
    return facts


def seconds_to_first_result(
    name: str, setting: str, workload: Workload, device: torch.device, threads: int, folder: str
) -> float:
    """From a model that is loaded, with whatever an earlier process has left in the folder's caches."""
    model, inputs = _set_up(name, setting, workload, device, threads, folder)
    start = time.perf_counter()
    make_step(workload, SETTINGS[setting], model, inputs)()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def _set_up(
    name: str, setting: str, workload: Workload, device: torch.device, threads: int, folder: str
) -> tuple[Any, dict[str, Any]]:
    os.environ |= {
        f"{kind}_CACHE_DIR": f"{folder}/{name}/{setting}/{kind}" for kind in ("TORCHINDUCTOR", "TRITON", "FUSEDOPS")
    }
    torch.set_num_threads(threads)
    hf.logging.set_verbosity_error()
    inductor_config.freezing = SETTINGS[setting].freezing  # Dynamo reads it too, before a compile's options apply
    return workload.model(device, SETTINGS[setting].attention), workload.inputs(device)


def _release(model: Any) -> None:
    """The contenders share one card, which could not hold all their training steps at once."""
    model.zero_grad()
    torch.cuda.empty_cache()


def timers_for(
    workload: Workload, step: Callable[..., Any], model: Any
) -> tuple[Callable[[], float], Callable[[], float]]:
    """The wall's milliseconds and the GPU's, for a token, a request or a step."""
    wall, gpu = partial(round_milliseconds, step, model.device), partial(gpu_milliseconds, step)
    if workload.job == "decode":
        return partial(token_milliseconds, step), partial(gpu_milliseconds_a_token, step)
    if workload.job == "stream":
        return lambda: wall() / REQUESTS, lambda: gpu() / REQUESTS
    if workload.job == "train":
        return partial(_in_training, wall, model), partial(_in_training, gpu, model)
    return wall, gpu


def _in_training(timer: Callable[[], float], model: Any) -> float:
    """The first round refills torch's memory pool, and ends with the card idle."""
    timer()
    milliseconds = timer()
    _release(model)
    return milliseconds


def _peak_gb(step: Callable[[], Any], device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() / 1e9


def time_round() -> float:
    return _timer()


def time_on_the_gpu() -> float | None:
    return _gpu_timer() if _gpu_timer else None


def time_first_token() -> float | None:
    return statistics.median(_first_token_timer() for _ in range(5)) if _first_token_timer else None


def make_step(workload: Workload, setting: Setting, model: Any, inputs: dict[str, Any]) -> Callable[..., Any]:
    if setting.runtime:
        return setting.runtime(model, inputs)
    if workload.job == "decode":
        return _make_generate(workload, setting, model, inputs)

    how: dict[str, Any] = {"options": {"skip_padding": True}} if setting.skip_padding else {"mode": setting.mode}
    how |= {"dynamic": True} if workload.job == "stream" else {}
    function = (lambda **inputs: [model(**inputs).loss]) if setting.loss_only else model
    run: Any = function
    if setting.liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model.get_base_model() if workload.lora else model)
    elif setting.optimize:
        run = fusedops.optimize(model, skip_padding=setting.skip_padding)
    elif setting.backend:
        run = torch.compile(function, backend=setting.backend, **how)
    if workload.job == "encode":
        return torch.no_grad()(lambda: run(**inputs)[0])
    if workload.job == "stream":
        return partial(_serve, run, workload.requests(model.device))

    def train() -> Any:
        model.zero_grad()
        with torch.autocast(
            model.device.type, torch.bfloat16, enabled=workload.dtype == torch.float32 or workload.lora
        ):
            loss = run(**inputs)[0]
        loss.backward()
        return loss.detach()

    return train


def _make_generate(workload: Workload, setting: Setting, model: Any, inputs: dict[str, Any]) -> Callable[..., Any]:
    options: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "do_sample": workload.samples, "eos_token_id": None}
    options |= SAMPLING if workload.samples else {}
    if setting.optimize:
        fusedops.optimize(model)
    elif setting.backend:
        config = hf.CompileConfig(backend=setting.backend, mode=setting.mode)
        compile_on_every_device(config)
        options |= {"cache_implementation": "static", "max_cache_len": workload.cache_length, "compile_config": config}
    # Whisper's own `generate` calls this one for each 30 seconds of sound, and drops what follows an end token.
    generate = partial(hf.GenerationMixin.generate, model) if model.config.is_encoder_decoder else model.generate
    return partial(generate, **inputs, **options)


@torch.no_grad()
def _serve(run: Callable[..., Any], requests: list[dict[str, Any]]) -> Any:
    """Each answer is awaited before the next request. Gives the last."""
    for request in requests:
        answer = run(**request)[0]
        if answer.is_cuda:
            torch.cuda.synchronize()
    return answer


def check_training(step: Callable[..., Any], model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    return gradients.check(step, model, partial(_in_float32, model), inputs)


def _in_float32(model: Any) -> Any:
    exact = torch.nn.Module.float(copy.deepcopy(model))
    if not hasattr(exact, "set_attn_implementation"):  # diffusers'
        return exact
    exact.set_experts_implementation("eager")
    exact.set_attn_implementation("sdpa" if exact._supports_sdpa else "eager")
    return exact


@torch.no_grad()
def error_of(workload: Workload, model: Any, inputs: dict[str, Any], result: Any) -> float:
    """Of the last token's logits, for the same prefix, or of the first samples' real tokens."""
    # A quantised model is compared with the one that it was made from.
    exact = replace(workload, quantised="").model(model.device).float() if workload.quantised else _in_float32(model)
    samples = slice(CHECKED_SAMPLES if workload.batch > 1 else None)  # an image's positions have no axis of samples
    few = {name: x[samples].float() if x.is_floating_point() else x[samples] for name, x in inputs.items()}
    if workload.job == "decode":
        text = result.sequences[:CHECKED_SAMPLES, :-1]
        whole = (
            few | {"decoder_input_ids": text}
            if "decoder_input_ids" in few
            else {"input_ids": text, "logits_to_keep": 1}
        )
        return relative_error(result.logits[-1][:CHECKED_SAMPLES], exact(**whole).logits[:, -1])
    real = few["attention_mask"].bool() if "attention_mask" in few and not model.config.is_encoder_decoder else ...
    return relative_error(result[:CHECKED_SAMPLES][real], exact(**few)[0][real])

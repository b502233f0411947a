"""Our decoding loop, behind transformers' `generate()`."""

import logging
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from packaging.version import Version
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from fusedops.decoding.decoder import Decoder
from fusedops.decoding.loop import Loop, Search, Step
from fusedops.hf import NAME
from fusedops.hf.continuation import Continuation
from fusedops.hf.search import check_search, max_length, read_search
from fusedops.hf.step import Names, decode
from fusedops.internals import huggingface
from fusedops.internals.modules import forward_hooks
from fusedops.internals.patches import replace_decoding_loop
from fusedops.part import Part
from fusedops.refusal import Refusal, require

_log = logging.getLogger("fusedops")


def take_over_decoding() -> None:
    """Of the models that `optimize` was given, and no others. An older transformers prepares its steps otherwise."""
    if Version(hf.__version__) >= Version("5.17"):
        replace_decoding_loop(_generate)


def _generate(
    stock: Callable[..., Any],
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    config = generation_config
    if part := Part.of(model):
        try:
            require(not synced_gpus, "several processes generate in step")
            _check_model(model, input_ids)
            _check_settings(config)
            check_search(logits_processor, stopping_criteria)
            text = Continuation(
                model, input_ids, arguments, max_length(stopping_criteria), part.decoder.forward(decode)
            )
            logits = text.read_prompt()
            search = read_search(logits_processor, stopping_criteria, config, logits)
        except Refusal as refusal:
            _log.info("%s runs transformers' loop, not fusedops', because %s", part.name, refusal.reason)
            # Given a static cache, that loop would otherwise compile the forward again, with stock Inductor.
            config.disable_compile = config.disable_compile or config.compile_config is None
        else:
            return _run(model, part.decoder, text, search, input_ids, logits, streamer, config, arguments)
    return stock(model, input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer, **arguments)


def _check_model(model: Any, prompt: Tensor) -> None:
    require(huggingface.supports_a_static_cache(model), "the model does not support a cache of fixed size")
    require(
        huggingface.attention_implementation(model) in ("sdpa", "eager", NAME), "its attention is another library's"
    )
    require(prompt.device == model.device and prompt.device.type in ("cpu", "cuda"), "the prompt is on another device")
    require(len(set(getattr(model, "hf_device_map", {}).values())) <= 1, "the model lies on several devices")
    require(prompt.dim() == 2 and prompt.numel() > 0, "the prompt is not a batch of tokens")
    # transformers leaves hooks behind that collect hidden states. They do nothing in a call that asks for none.
    hooks = (getattr(hook, "__module__", None) for hook in forward_hooks(model))
    require(all(owner == "transformers.utils.output_capturing" for owner in hooks), "a module has a hook")


def _check_settings(config: Any) -> None:
    for name in (
        "output_attentions",
        "output_hidden_states",
        "prefill_chunk_size",
        "compile_config",
        "disable_compile",
    ):
        require(not getattr(config, name), f"{name} is set")
    require(not config.is_assistant, "it assists another model")


def _run(
    model: Any,
    decoder: Decoder,
    text: Continuation,
    search: Search,
    prompt: Tensor,
    logits: Tensor,
    streamer: Any,
    config: Any,
    arguments: dict[str, Any],
) -> Any:
    steps: list[Step] = []
    with decoder.workspace(next(model.parameters()), prompt.device) as space, huggingface.decoding_mode(model):
        for step in Loop(space, text, decoder.choose, search).run(prompt, logits):
            steps.append(step)
            if streamer is not None:
                streamer.put(step.tokens.clone())
        cache = text.filled_cache(prompt.shape[1] + len(steps) - 1) if config.return_dict_in_generate else None
    if streamer is not None:
        streamer.end()
    sequences = torch.cat([prompt, torch.stack([step.tokens for step in steps], 1).to(prompt.device)], 1)
    if not config.return_dict_in_generate:
        return sequences
    output: Any = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
    return output(
        sequences=sequences,
        scores=tuple(step.scores for step in steps) if search.keeps_scores else None,
        logits=tuple(step.logits for step in steps) if search.keeps_logits else None,
        **{Names.of(model, arguments).cache: cache},
    )

"""transformers, from 5.17 to 5.27, accelerate and TRL."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

UNHOOKED_FORWARD = "_old_forward"  # where accelerate keeps a module's forward while its hook stands in
OWN_HEAD = "fused_lm_head"  # the keyword by which TRL has a forward call the backbone, and then a head of its own


def compile_on_every_device(compile_config: Any) -> None:
    """`generate` compiles for a CPU only when told so."""
    compile_config._compile_all_devices = True


def supports_a_static_cache(model: Any) -> bool:
    return model._can_compile_fullgraph


def advances_as_usual(model: Any) -> bool:
    from transformers import GenerationMixin

    method = getattr(model._update_model_kwargs_for_generation, "__func__", None)
    return method is GenerationMixin._update_model_kwargs_for_generation


def advance(model: Any, arguments: dict[str, Any], tokens: int) -> dict[str, Any]:
    """Extends the masks and the positions among `generate`'s arguments by this many tokens."""
    return model._update_model_kwargs_for_generation({}, arguments, model.config.is_encoder_decoder, tokens)


def attention_implementation(model: Any) -> str:
    return model.config.get_text_config(decoder=True)._attn_implementation


def runs_on_sdpa(model_class: Any) -> bool:
    """Any other model is written for eager attention's additive masks."""
    return model_class._supports_sdpa and model_class._can_set_attn_implementation()


def gate_of(experts: Any) -> Any:
    """The function between their two products."""
    return experts._apply_gate if experts.has_gate else experts.act_fn


def norm_after_experts(experts: Any) -> Any:
    """A function of the second product and each row's expert, or None. 5.17 has none."""
    return experts._apply_post_expert_norm if getattr(experts, "has_post_expert_norm", False) else None


def is_the_callers(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def pad_token(generation_config: Any) -> Tensor | None:
    return generation_config._pad_token_tensor


def decoding_mode(model: Any) -> AbstractContextManager[object]:
    """On a GPU, 5.17 runs experts in another way while it decodes."""
    return getattr(model, "_optimize_model_for_decode", nullcontext)()


def is_input_gradient_hook(hook: Any) -> bool:
    """That of `enable_input_require_grads`, or peft's stand-in for it."""
    library, name = (getattr(hook, each, None) or "" for each in ("__module__", "__name__"))
    return library.startswith(("transformers.", "peft.")) and name.startswith("make_inputs_require_grad")

"""A tiny random model of any architecture in transformers. The rules go by the names of its settings."""

import re
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import transformers as hf

from sweep import particulars

MAX_PARAMETERS = 140e6
MAX_SIDE, PATCHES_A_SIDE = 320, 16  # a larger image is cut down to so many patches

HIDDEN = 64
PLACEHOLDERS = {"image": 21, "audio": 22}  # in any vocabulary, and past the tokens of the text

DEPTHS = {r"(num_|n_)?(hidden_|encoder_|decoder_|text_|vision_)?layers?|depth": 2}
WIDTHS = {
    r"(encoder_|decoder_)?hidden_(size|dim)|d_model|n_embd|dim|emb_dim|embed_dim|embedding_(size|dim)": HIDDEN,
    r"word_embed_proj_dim|d_embed|hidden_size_global|output_hidden_size|out_hidden_size": HIDDEN,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)\w*|d_ff|n_inner|d_inner|dff": 128,
    r"(num_|n_)?(encoder_|decoder_)?(attention_)?heads?": 4,
    r"num_(key_value|kv)_heads": 2,
    r"head_dim|d_kv|d_head|attention_head_dim|kv_channels|global_head_dim|query_pre_attn_scalar": 16,
    r"rotary_dim|qk_rope_head_dim|qk_nope_head_dim": 8,
    r"v_head_dim|qk_head_dim|kv_lora_rank|q_lora_rank": 16,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk": 2,
    r"vocab_size_per_layer_input": 100,
    r"hidden_size_per_layer_input": 8,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window|local_attention": 8,
    r"max_source_positions": 32,
    r"num_filters": 8,
    r"num_queries": 10,
    r"mamba_(n|num)_heads": 8,
    r"mamba_(d_head|head_dim|d_state)|state_size|chunk_size|mamba_chunk_size": 16,
}
OFTEN_UNSET = "num_key_value_heads|head_dim|moe_num_experts|n_routed_experts|num_experts_per_tok"

UNSET = {"vocab_size": 100, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
ANY_WIDTH = r"\w*(hidden_size|dim|dimension)"


def _shrunk(config: Any, rules: dict[str, int], tied: Container[int]) -> Any:
    """Only what changes is passed, so that the class works out again what follows from it.

    Any width that is in `tied` is taken to follow a hidden size.
    """
    defaults = config.to_dict()
    settings = _set_by_its_owner(config)
    depth = defaults.get("num_hidden_layers")
    for name, value in defaults.items():
        size = next((size for rule, size in rules.items() if re.fullmatch(rule, name)), None)
        if isinstance(part := vars(config).get(name), hf.PreTrainedConfig):
            settings[name] = _shrunk(part, *((rules, tied) if "backbone" not in name else (DEPTHS, ())))
        elif size and (type(value) is int or (value is None and re.fullmatch(OFTEN_UNSET, name))):
            settings[name] = size if value is None else min(size, value)
        elif type(value) is int and value in tied and re.fullmatch(ANY_WIDTH, name):
            settings[name] = HIDDEN
        elif name == "depths" and isinstance(value, list):
            settings[name] = [min(each, 2) for each in value]
        elif isinstance(value, list) and len(value) == depth and len(value) > 4:  # an entry a layer: keep each kind
            settings[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        elif re.fullmatch(r"(image|audio)_token_(id|index)", name):
            settings[name] = PLACEHOLDERS[name[:5]]
    if "num_key_value_heads" in settings and defaults["num_key_value_heads"] == defaults.get("num_attention_heads"):
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if rules is not DEPTHS:
        _fit_rotary_sections(defaults, settings)
        _fit_related_settings(defaults, settings)
        _fit_image(defaults, settings)
    return type(config)(**settings | particulars.SETTINGS.get(config.model_type, {}))


def _set_by_its_owner(config: Any) -> dict[str, Any]:
    """Where a part differs from its class's defaults. Stages are worked out again, unless they have fixed names."""
    own, usual = config.to_dict(), {}
    with suppress(Exception):
        usual = type(config)().to_dict()
    derived = r"stage_names|out_indices|layer_types|rope_\w+|\w*head_dim|per_layer_config|_\w+"
    if "num_hidden_layers" in own:
        derived += "|out_features"
    return {name: x for name, x in own.items() if x != usual.get(name, x) and not re.fullmatch(derived, name)}


def _hidden_sizes(config: Any) -> set[int]:
    own = {x for name, x in vars(config).items() if name in ("hidden_size", "d_model") and type(x) is int}
    return own.union(*(_hidden_sizes(part) for part in vars(config).values() if isinstance(part, hf.PreTrainedConfig)))


def _fit_image(defaults: dict[str, Any], settings: dict[str, Any]) -> None:
    side, patch = defaults.get("image_size"), defaults.get("patch_size")
    if type(side) is int and side > MAX_SIDE:
        settings["image_size"] = PATCHES_A_SIDE * (patch if type(patch) is int else 8)


def _fit_related_settings(defaults: dict[str, Any], settings: dict[str, Any]) -> None:
    if (
        "qk_rope_head_dim" in settings
        and "head_dim" in settings
        and defaults["head_dim"] == defaults["qk_rope_head_dim"]
    ):
        settings["head_dim"] = settings["qk_rope_head_dim"]
    if "attn_layer_period" in defaults:
        settings |= {"attn_layer_period": 2, "attn_layer_offset": 1}
    if "attn_layer_indices" in defaults:
        settings["attn_layer_indices"] = [1]
    if "attention_types" in defaults:
        settings["attention_types"] = [[["global", "local"], 1]]
    if "mamba_d_ssm" in defaults:
        settings["mamba_d_ssm"] = settings["mamba_n_heads"] * settings["mamba_d_head"]
    if "num_kv_shared_layers" in defaults:
        settings["num_kv_shared_layers"] = 0
    if "num_heads" in settings and "expand" in defaults and "head_dim" in settings:
        settings |= {"num_heads": settings["hidden_size"] * defaults["expand"] // settings["head_dim"], "n_groups": 1}
    for name, size in UNSET.items():
        if name in defaults and defaults[name] is None:
            settings[name] = size


def _fit_rotary_sections(defaults: dict[str, Any], settings: dict[str, Any]) -> None:
    """Models with several kinds of position split a head's pairs among them."""
    rotary = defaults.get("rope_parameters") or {}
    if "rope_theta" in rotary and re.search("vl|glm4v|glm_|omni|ocr|cosmos", defaults["model_type"]):
        pairs = int(settings.get("qk_rope_head_dim", 16) * rotary.get("partial_rotary_factor", 1)) // 2
        settings["rope_parameters"] = rotary | {"mrope_section": [pairs // 4, pairs // 4, pairs // 2]}


def configs(architecture: str) -> Iterator[Callable[[], Any]]:
    """Smallest first. Widths hang together in more ways than the rules know, so the last keeps them."""
    config = hf.AutoConfig.for_model(architecture)
    for rules, tied in (DEPTHS | WIDTHS, _hidden_sizes(config)), (DEPTHS | WIDTHS, set()), (DEPTHS, set()):
        yield partial(_shrunk, config, rules, tied)


def build(config: Callable[[], Any], auto: Any = hf.AutoModel) -> Any:
    return randomised(partial(auto.from_config, config(), dtype=torch.float32))


def randomised(make: Callable[[], Any]) -> Any:
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in make().parameters())
    if count > MAX_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    model = make().eval()
    with torch.no_grad():
        for parameter in model.parameters():  # fresh gains are ones and fresh biases zeros, which hide mistakes
            if parameter.dim() == 1 and parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
            elif parameter.dim() == 2 and parameter.is_floating_point():
                parameter.normal_(std=max(parameter.shape[1], 64) ** -0.5)
    return model

"""A tiny random model of each transformer in diffusers, and guesses at its inputs. Both go by names."""

import inspect
import re
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.models import transformers as models

from sweep import tiny
from sweep.inputs import BATCH, Inputs
from sweep.trial import Candidate

HEADS, WIDTH = 2, 32  # every text and pooled input has this width
FRAMES, SIDE, WORDS = 3, 8, 12

SIZES = {
    r"(num_|n_)?(\w+_)?(layers|blocks)|(dit_)?depth": 2,
    r"(num_|n_|dit_|text_num_|audio_num_)?(cross_|key_value_|kv_)?(attention_)?heads": HEADS,
    r"(\w+_)?(intermediate_size|ffn_dim|ff_dim|ffn_hidden_size|ff_inner_dim|intermediate_dim)": 64,
    r"approximator_hidden_dim": 64,
    r"(\w+_)?text_(\w+_)?dim\w*|joint_attention_dim|caption_channels|cap_feat_dim|context_in_dim": WIDTH,
    r"llm_features_dim|pooled_projection_dim|cond(ition|_token)_dim|global_cond_dim|image_embed_dim": WIDTH,
    r"num_experts": 4,
}
HIDDEN = r"hidden_size|dim|dit_dim|embed_dim|caption_projection_dim|(audio_)?cross_attention_dim"
UNSET = {"in_channels": 32, "out_channels": 32, "patch_size": 2, "caption_channels": WIDTH, "sample_size": SIDE}
PARTICULARS: dict[str, dict[str, Any]] = {
    "ConsisIDTransformer3DModel": {"sample_width": SIDE, "sample_height": SIDE, "max_text_seq_length": WORDS},
    "CogVideoXTransformer3DModel": {"sample_width": SIDE, "sample_height": SIDE, "max_text_seq_length": WORDS},
    "HiDreamImageTransformer2DModel": {"caption_channels": [WIDTH] * 2, "llama_layers": [0, 1] * 2, "patch_size": 2}
    | {"axes_dims_rope": (64, 32, 32), "max_resolution": (SIDE, SIDE)},
    "HunyuanDiT2DModel": {"cross_attention_dim": WIDTH, "cross_attention_dim_t5": WIDTH, "patch_size": 2}
    | {"text_len": WORDS, "text_len_t5": WORDS, "use_style_cond_and_image_meta_size": False},
    "Kandinsky5Transformer3DModel": {"model_dim": 128},
    "LatteTransformer3DModel": {"norm_type": "ada_norm_single", "video_length": FRAMES, "cross_attention_dim": 176},
    "PixArtTransformer2DModel": {"use_additional_conditions": False},
    "PriorTransformer": {"embedding_dim": WIDTH, "num_embeddings": WORDS},
    "StableAudioDiTModel": {"global_states_input_dim": WIDTH, "cross_attention_input_dim": WIDTH},
    "WanVACETransformer3DModel": {"vace_layers": [0, 1], "vace_in_channels": 16},
}

NAMES = [name for name, member in vars(models).items() if inspect.isclass(member) and issubclass(member, ModelMixin)]


def _settings(kind: type, fills_unset: bool) -> dict[str, Any]:
    """Heads keep their size, since the rotary's sections add up to it."""
    defaults = {name: each.default for name, each in inspect.signature(kind).parameters.items()}
    settings: dict[str, Any] = {}
    heads = next((x for name, x in defaults.items() if re.fullmatch(r"(num|n|dit)_(attention_)?heads", name)), HEADS)
    for name, value in defaults.items():
        size = next((size for rule, size in SIZES.items() if re.fullmatch(rule, name)), None)
        if value is None and name in UNSET and (fills_unset or name == "in_channels"):
            settings[name] = UNSET[name]
        elif type(value) is int and size:
            settings[name] = min(size, value)
        elif type(value) is int and re.fullmatch(HIDDEN, name):
            head = defaults.get("attention_head_dim", defaults.get("head_dim", value // heads))
            settings[name] = HEADS * (head // 2 if name.startswith("audio") else head)
    return settings | PARTICULARS.get(kind.__name__, {})


def _positions(count: int, axes: int) -> torch.Tensor:
    return torch.randint(SIDE, (count, axes)).float()


def _guesses(model: Any) -> Iterator[Inputs]:
    """Every layout of the latents, with the arguments that it requires or names."""
    config, wanted = model.config, inspect.signature(model.forward).parameters
    names = "in_channels in_visual_dim io_channels in_dim latent_dim embedding_dim hidden_size"
    channels = next((config[name] for name in names.split() if config.get(name)), WIDTH)
    tokens, axes = SIDE * SIDE, len(config.get("axes_dims_rope", "thw"))
    layouts = [
        [tokens, channels],
        [channels, SIDE, SIDE],
        [channels, FRAMES, SIDE, SIDE],
        [FRAMES, channels, SIDE, SIDE],
        [FRAMES, SIDE, SIDE, channels],
        [channels, tokens],
        [channels],
    ]
    real = torch.arange(WORDS) < torch.tensor([[WORDS], [7]])
    for layout, width in product(layouts, dict.fromkeys([WIDTH, config.get("cross_attention_dim") or WIDTH])):
        latents, text = torch.randn(BATCH, *layout), torch.randn(BATCH, WORDS, width)
        known = {
            "hidden_states|inputs_embeds|control_hidden_states": latents,
            "encoder_hidden_states(_t5|_2)?|text_bth": text,
            "image_embeds": text if "encoder_hidden_states_2" in wanted else None,
            "encoder_(attention_|hidden_states_)?mask(_2)?|text_embedding_mask(_t5)?": real,
            "(r_)?timesteps?|t": torch.tensor([3.0, 500.0]),
            "timestep_r|guidance": torch.tensor([2.0, 3.0]) if _is_guided(config, wanted) else None,
            "pooled_(projections|embeds)|proj_embedding": torch.randn(BATCH, WIDTH),
            "global_hidden_states": torch.randn(BATCH, 1, WIDTH),
            "img_ids": _positions(tokens, axes) if "txt_ids" in wanted else None,
            "txt_ids": _positions(WORDS, axes),
            "position_ids": _positions(WORDS + tokens, axes),
            "img_shapes": [[(1, SIDE, SIDE)]] * BATCH,
            "original_size|target_size|crop_coords": torch.full((BATCH, 2), float(SIDE)),
            "class_labels": torch.tensor([1, 2]),
            "audio_hidden_states": torch.randn(BATCH, WORDS, channels) if "audio_timestep" in wanted else None,
            "audio_encoder_hidden_states": text,
            "audio_num_frames": WORDS,
            "text_lens": real.sum(1),
            "num_frames": 1,
            "height|width": SIDE,
            "padding_mask": torch.zeros(1, 1, SIDE, SIDE),
            "x": [*latents],
            "cap_feats|text_encoder_layers": [*text] if "x" in wanted else [text] * 4,
            "encoder_hidden_states_llama3": text.expand(2, -1, -1, -1),
            "visual_rope_pos": [torch.arange(size) for size in (FRAMES, SIDE // 2, SIDE // 2)],
            "text_rope_pos": torch.arange(WORDS),
            "prior_token_id": torch.randint(20, (BATCH, tokens // 4)),
            "prior_token_drop": torch.tensor([False, True]),
        }
        given = {name: x for name in wanted for rule, x in known.items() if re.fullmatch(rule, name) and x is not None}
        yield given
        yield {name: x for name, x in given.items() if not name.startswith("encoder")}


def _is_guided(config: Any, wanted: Any) -> bool:
    required = "timestep_r" in wanted and wanted["timestep_r"].default is inspect.Parameter.empty
    return required or bool(config.get("guidance_embeds"))


def candidates(name: str) -> Iterator[Candidate]:
    kind = getattr(models, name)
    for fills_unset in (False, True):
        yield partial(tiny.randomised, partial(kind, **_settings(kind, fills_unset))), _guesses

"""Guesses at a transformers model's inputs, from the names of its arguments and settings."""

import inspect
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from sweep.particulars import BATCH, INPUTS

LENGTH, ANSWER = 24, 9
WORDS_FIRST = 8  # come before an image's or a sound's placeholders
GRID = 4  # patches a side, where images come as rows of patches

Inputs = dict[str, Any]


def padded_text(length: int = LENGTH) -> dict[str, Tensor]:
    """Padded on the right in one sample, and on the left in the other."""
    mask = torch.ones(BATCH, length, dtype=torch.long)
    mask[0, -7:] = mask[1, :5] = 0
    return {"input_ids": torch.randint(3, 20, (BATCH, length)), "attention_mask": mask}


def guesses(model: Any) -> Iterator[Inputs]:
    """Fullest first."""
    wanted = inspect.signature(model.forward).parameters
    pictures, sounds = (
        [each for each in make(model.config, wanted) if next(iter(each)) in wanted] for make in (_pictures, _sounds)
    )
    text, companions = padded_text(), _companions(model.config)
    short = {name: x[:, :12] for name, x in text.items()}
    paired: list[Inputs] = []
    if "input_ids" in wanted:
        seen, heard = (_counted(model, *each) for each in (("image", pictures), ("audio", sounds)))
        paired = [_in_text(*parts) for parts in ([*seen[:1], *heard[:1]], *zip(seen), *zip(heard)) if parts]
        paired += [words | signal for words in (text, short) for signal in (*pictures, *sounds)]
    own = INPUTS.get(model.config.model_type, lambda _: {})(model.config)
    for guess in [*paired, text, *pictures, *sounds, *_others(model.config, wanted, text)]:
        inputs = {name: x for name, x in (companions | guess | own).items() if name in wanted and x is not None}
        if inputs.keys() - {"attention_mask", *companions}:
            yield inputs


def setting(config: Any, names: str, default: Any, parts: str = "vision_config image_config encoder_config") -> Any:
    holders = [*(getattr(config, part, None) for part in parts.split()), config]
    return next((x for part in holders for name in names.split() if (x := getattr(part, name, None))), default)


def _counted(model: Any, kind: str, signals: list[Inputs]) -> list[tuple[Inputs, int, int]]:
    """Each signal that the model's encoder takes, with the placeholder token and how many a sample needs."""
    token = setting(model.config, f"{kind}_token_id {kind}_token_index", None, "")
    encode, found = getattr(model, f"get_{kind}_features", None), []
    if token is None or encode is None:
        return []
    if queries := setting(model.config, "num_query_tokens", 0, ""):
        return [(signal, token, queries) for signal in signals]
    for signal in signals:
        with suppress(Exception):
            wanted = inspect.signature(encode).parameters
            features = encode(**{name: x for name, x in signal.items() if name in wanted}, return_dict=True)
            rows = features.get("pooler_output", features.get("last_hidden_state"))
            found.append((signal, token, sum(x[..., 0].numel() for x in rows) // BATCH))
    return found


def _in_text(*parts: tuple[Inputs, int, int]) -> Inputs:
    inputs: Inputs = padded_text(LENGTH + sum(count + 1 for _, _, count in parts))
    kinds, start = torch.zeros_like(inputs["input_ids"]), WORDS_FIRST
    for signal, token, count in parts:
        inputs["input_ids"][:, start : start + count] = token
        kinds[:, start : start + count] = "pixel_values" in signal
        inputs, start = inputs | signal, start + count + 1
    return inputs | {"mm_token_type_ids": kinds, "moe_mm_token_type_ids": kinds}


def _companions(config: Any) -> Inputs:
    """What some models need beside their main input."""
    return {
        "decoder_input_ids": torch.randint(3, 20, (BATCH, ANSWER)),
        "qformer_input_ids": torch.randint(3, 20, (BATCH, ANSWER)),
        "lang_ids": torch.zeros(BATCH, dtype=torch.long),
    }


def _pictures(config: Any, wanted: Container[str]) -> Iterator[Inputs]:
    """The first key of each is its main input."""
    side, channels = (
        setting(config, "image_size crop_size resolution", 64),
        setting(config, "num_channels in_channels", 3),
    )
    height, width = [side, side] if isinstance(side, int) else side
    patch, frames = setting(config, "patch_size", 16), setting(config, "num_frames frames_per_clip", 2)
    if isinstance(patch, int):
        yield from _patches(config, wanted, patch, channels)
    sizes = {"image_sizes": torch.tensor([[height, width]] * BATCH)}
    for rest in sizes, {}:
        yield {"pixel_values": torch.randn(BATCH, channels, height, width)} | rest
    for crops in (1, 2, 3):
        yield {"pixel_values": torch.randn(BATCH, crops, channels, height, width)} | sizes
    for name in ("pixel_values", "pixel_values_videos"):
        for videos in (1, BATCH):
            yield {name: torch.randn(videos, frames, channels, height, width)}


def _patches(config: Any, wanted: Container[str], side: int, channels: int) -> Iterator[Inputs]:
    count, width = BATCH * GRID * GRID, channels * side * side
    if "grid_thw" in wanted or "image_grid_thw" in wanted:
        grid, merge = torch.tensor([[1, GRID, GRID]] * BATCH), torch.full((BATCH,), 2)
        rest = {"grid_thw": grid, "image_grid_thw": grid, "merge_sizes": merge, "image_merge_sizes": merge}
        for shape in [2 * width], [width], [channels, side, side]:
            for name in ("pixel_values", "hidden_states"):
                yield {name: torch.randn(count, *shape)} | rest
    if "target_sizes" in wanted:
        strip = torch.randn(1, channels, side, side * count * 4)
        yield {"pixel_values": strip, "target_sizes": torch.full((BATCH, 2), 2 * GRID, dtype=torch.int32)}
    if "spatial_shapes" in wanted:
        rest = {"spatial_shapes": torch.tensor([[4, 4]] * BATCH), "pixel_attention_mask": torch.arange(24) < 16}
        rest["pixel_attention_mask"] = rest["pixel_attention_mask"].long().expand(BATCH, -1)
        yield {"pixel_values": torch.randn(BATCH, 24, width)} | rest
    if "pixel_position_ids" in wanted or "image_position_ids" in wanted:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(BATCH, -1, -1)
        rest = {"pixel_position_ids": places, "image_position_ids": places}
        for pooled in (1, 9):
            yield {"pixel_values": torch.rand(BATCH, 36, pooled * width)} | rest


def _sounds(config: Any, wanted: Container[str]) -> Iterator[Inputs]:
    parts = "audio_config encoder_config speech_config"
    names = "num_mel_bins input_feat_per_channel input_feat_size feature_projection_input_dim input_dim feature_size"
    bins, frames = setting(config, names, 80, parts), 2 * setting(config, "max_source_positions", 32, parts)
    for shape in [4000], [1, 4000], [setting(config, "max_length", frames, parts), bins]:
        yield {"input_values": torch.randn(BATCH, *shape)}
    for shape in [bins, frames], [frames, bins], [frames, 128], [frames, 4 * bins], [bins, 200], [1, frames, bins]:
        features = {"input_features": torch.randn(BATCH, *shape)}
        heard = torch.ones(BATCH, 200 if 200 in shape else frames, dtype=torch.bool)
        if masks := {name: heard for name in ("input_features_mask", "feature_attention_mask") if name in wanted}:
            yield features | masks
        yield features


def _others(config: Any, wanted: Container[str], text: Inputs) -> Iterator[Inputs]:
    """Layouts, time series and embeddings."""
    if "bbox" in wanted:
        yield text | {"bbox": torch.rand(BATCH, LENGTH, 4)}
    if "past_values" in wanted:
        length = setting(config, "context_length", 32)
        yield {"past_values": torch.randn(BATCH, length, setting(config, "num_input_channels", 1))}
        yield {"past_values": torch.randn(BATCH, length)}
    hidden = torch.randn(BATCH, LENGTH, setting(config, "d_model hidden_size", 64, ""))
    for name in ("inputs_embeds", "inputs", "query_embeds", "hidden_states"):
        yield {name: hidden, "attention_mask": text["attention_mask"]}

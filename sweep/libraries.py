"""The architectures that the sweep tries, by the library that defines them."""

from collections.abc import Callable
from functools import partial

from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from sweep import diffusion, trial, vision

NAMES = {"transformers": [*MODEL_MAPPING_NAMES], "diffusers": diffusion.NAMES, "timm": vision.NAMES}
SOURCES = {"transformers": trial.in_transformers, "diffusers": diffusion.candidates, "timm": vision.candidates}
TRIALS: dict[str, Callable[[str], trial.Outcome]] = {
    name: partial(trial.run, source=SOURCES[library]) for library, names in NAMES.items() for name in names
}

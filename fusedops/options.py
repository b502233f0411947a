"""Splits `torch.compile`'s mode and options into ours and Inductor's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fusedops.report import FAMILIES


@dataclass(frozen=True)
class Options:
    families: tuple[str, ...] = FAMILIES
    skip_padding: bool = False
    inductor: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def parse(options: Mapping[str, Any] | None, mode: str | None = None) -> "Options":
        from torch._inductor import config  # slow to import, and explicit calls never need it

        rest = dict(options or {})
        mode = rest.pop("mode", mode)
        skip_padding = rest.pop("skip_padding", False)
        if not isinstance(skip_padding, bool):
            raise ValueError(f"fusedops: skip_padding is {skip_padding!r}, but must be True or False")
        disabled = rest.pop("disable", ())
        if not isinstance(disabled, list | tuple | set | frozenset) or any(name not in FAMILIES for name in disabled):
            raise ValueError(f"fusedops: disable is {disabled!r}, but must be a list from {', '.join(FAMILIES)}")
        unknown = [key for key in rest if not hasattr(config, key.replace("-", "_").split(".")[0])]
        if unknown:
            raise ValueError(f"fusedops: {unknown[0]!r} is neither ours (skip_padding, disable, mode) nor Inductor's")
        # torch's own wrapper expands the mode, and checks the options' names and types.
        inductor = torch._TorchCompileInductorWrapper(mode, rest, None).config
        return Options(tuple(family for family in FAMILIES if family not in disabled), skip_padding, inductor)

"""Splits `torch.compile`'s mode and options into ours and Inductor's."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fusedops.report import FAMILIES


@dataclass(frozen=True)
class Options:
    families: tuple[str, ...] = FAMILIES
    skip_padding: bool = False
    inductor: dict[str, Any] = field(default_factory=dict)
    defers_logits: bool = False  # `optimize` sets this, for a graph that is a whole forward

    @property
    def has_cuda_graphs(self) -> bool:
        return bool(self.inductor.get("triton.cudagraphs"))

    def for_a_feeder(self) -> "Options":
        """For a graph whose results other graphs read. They may read padded rows, and after its next replay."""
        inductor = self.inductor | {"triton.cudagraphs": False} if self.has_cuda_graphs else self.inductor
        return replace(self, skip_padding=False, inductor=inductor)

    @staticmethod
    def parse(options: Mapping[str, Any] | None, mode: str | None = None) -> "Options":
        from fusedops.internals.inductor import config, settings_of  # slow to import, and explicit calls never need it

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
        families = tuple(family for family in FAMILIES if family not in disabled)
        return Options(families, skip_padding, settings_of(mode, rest))

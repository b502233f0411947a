"""An attention mask that is built only if something other than our attention reads it."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fusedops.internals.dispatch import tree_map_only
from fusedops.internals.subclasses import Wrapper, count_writes
from fusedops.ops.attention.calls import PlanCall


@dataclass(frozen=True)
class Form:
    """The band lines the last query up with the last key, so it stays the same as a cache grows."""

    dtype: torch.dtype  # boolean, or else additive as eager attention has it
    low: int | None
    high: int | None
    rest: Literal["none", "mask", "documents"] = "none"


class CompactMask(Wrapper):
    """Stands for a `[batch, 1, queries, keys]` mask: a band, and a rest that `form` names.

    That rest is a mask which broadcasts, or the offsets of documents that lie end to end in the batch's rows.
    """

    form: Form
    rest: Tensor
    arguments: dict[str, Any] | None = None  # attention's, with the plan of `rest`, which all layers share
    dense: Tensor | None = None

    @staticmethod
    def of(shape: Any, form: Form, rest: Tensor) -> "CompactMask":
        mask = CompactMask.without_data(shape, form.dtype, rest.device)
        mask.form, mask.rest = form, rest
        return mask

    def built(self) -> Tensor:
        if self.dense is None:
            shown = self.rest.new_ones(self.shape, dtype=torch.bool)
            lowest, highest = band_of(self).values()
            shown = shown if lowest is None else shown.triu(lowest)
            shown = shown if highest is None else shown.tril(highest)
            if self.form.rest != "none":
                shown = shown & (self.rest if self.form.rest == "mask" else same_document(self.rest, *self.shape[::2]))
            self.dense = typed(shown, self.form.dtype)
        return self.dense

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(CompactMask, CompactMask.built, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Form]:
        return ["rest"] if self.dense is None else ["rest", "dense"], self.form

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], form: Form, shape: Any, _strides: Any) -> "CompactMask":
        mask = CompactMask.of(shape, form, tensors["rest"])
        mask.dense = tensors.get("dense")
        return mask

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompactMask({list(self.shape)}, {self.form})"


# Dynamo looks into no method of a tensor, so these are functions.
def is_intact(mask: CompactMask) -> bool:
    return mask.dense is None or not (torch.compiler.is_compiling() or count_writes(mask) > 0)


def band_of(mask: CompactMask) -> dict[str, int | None]:
    diagonal = mask.shape[3] - mask.shape[2]
    ends = {"lowest_offset": mask.form.low, "highest_offset": mask.form.high}
    return {name: None if end is None else diagonal + end for name, end in ends.items()}


def arguments_for(mask: CompactMask) -> dict[str, Any]:
    """Attention's, where the rest is no documents."""
    has_rest = mask.form.rest != "none"
    if torch.compiler.is_compiling():
        return band_of(mask) | ({"mask": mask.rest} if has_rest else {})
    if mask.arguments is None:
        bits, blocks = PlanCall(mask=mask.rest).run() if has_rest else (None, None)
        mask.arguments = band_of(mask) | {"plan_bits": bits, "plan_blocks": blocks}
    return mask.arguments


def typed(shown: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bool:
        return shown
    return torch.where(shown, shown.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def same_document(offsets: Tensor, batch: int, length: int) -> Tensor:
    tokens = torch.arange(batch * length, device=offsets.device).view(batch, 1, length)
    documents = (tokens[..., None] >= offsets).sum(-1)
    return documents[..., None] == documents[..., None, :]

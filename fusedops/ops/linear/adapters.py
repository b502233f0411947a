"""The adapters' share of a layer's gradient.

Each is cut at `low = scale * x @ a.T`. Its products on either side of that are the library's, in the adapter's own
type. In 16 bits, adapters that read one x make those together, and so read it once.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedops.ops.gradient import Tensors
from fusedops.ops.linear.calls import Adapter
from fusedops.ops.linear.matrices import as_matrix


@dataclass(frozen=True)
class _Member:
    index: int
    rank: int
    scale: float


def _product(left: Tensor, right: Tensor) -> Tensor:
    dtype = torch.promote_types(left.dtype, right.dtype)
    return left.to(dtype) @ right.to(dtype)


def _parts(stack: Tensor, ranks: list[int]) -> Sequence[Tensor]:
    """Adapters' matrices that lie one above another make one product. In fp32 cuBLAS would sum that less accurately."""
    return stack.split(ranks) if stack.dtype == torch.float32 else [stack]


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


class AdapterGradients:
    def __init__(self, needs: set[str]) -> None:
        self.needs = needs
        self.groups: dict[str, list[_Member]] = defaultdict(list)  # by the name of their x

    def forward(self, call: Any) -> tuple[Any, dict[str, Any]]:
        """The call with each `low` in place of its x and a, and the tensors to save."""
        adapters, saved = call.adapters(), {}
        changes: dict[str, Any] = {}
        for index, adapter in adapters.items():
            if adapter.a is None:
                raise NotImplementedError(f"{call.op_name} has no gradient without adapter_a{index}")
            name = "x" if adapter.x is None else f"adapter_x{index}"
            self.groups[name].append(_Member(index, adapter.a.shape[0], adapter.scale))
            saved[f"adapter_b{index}"] = adapter.b
            if f"adapter_a{index}" in self.needs:
                saved[name] = getattr(call, name)
        for name, members in self.groups.items():
            a = saved[f"a of {name}"] = _joined([_scaled(adapters[each.index].a, each.scale) for each in members], 0)
            x, ranks = as_matrix(getattr(call, name)), [each.rank for each in members]
            low = saved[f"low of {name}"] = _joined([_product(x, part.T) for part in _parts(a, ranks)], 1)
            for each, piece in zip(members, low.split(ranks, 1), strict=True):
                rows = piece.view(*call.x.shape[:-1], each.rank)
                changes |= Adapter(x=rows, b=adapters[each.index].b).named(each.index)
        return call.replace(**changes), saved

    def backward(self, saved: Tensors, dys: Mapping[int, Tensor], found: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
        """Puts the adapters' gradients in `found`. Gives the `dy @ weight` that they add to that of the layers' x."""
        terms = []
        for name, members in self.groups.items():
            like = next((dys[each.index] for each in members if each.index in dys), None)
            if like is None:
                continue
            a, ranks, d_lows = saved[f"a of {name}"], [each.rank for each in members], []
            for each, low in zip(members, saved[f"low of {name}"].split(ranks, 1), strict=True):
                dy, b = dys.get(each.index), f"adapter_b{each.index}"
                d_lows.append(torch.zeros_like(low) if dy is None else _product(as_matrix(dy), saved[b]))
                if dy is not None and b in self.needs:
                    found[b] = _product(as_matrix(dy).T, low)
            d_low = _joined(d_lows, 1)
            if any(f"adapter_a{each.index}" in self.needs for each in members):
                d_a = _joined([_product(part, as_matrix(saved[name])) for part in _parts(d_low.T, ranks)], 0)
                for each, piece in zip(members, d_a.split(ranks), strict=True):
                    found[f"adapter_a{each.index}"] = _scaled(piece, each.scale) if each.index in dys else None
            if name == "x":
                terms.append((d_low.to(like.dtype), a.to(like.dtype)))
            elif name in self.needs:
                found[name] = (d_low.to(like.dtype) @ a.to(like.dtype)).view(*like.shape[:-1], a.shape[1])
        return terms

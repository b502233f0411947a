"""Spells out what a `flex_attention` call does to its scores, in whole tensors, for the attention pattern to read.

Its `score_mod` and `mask_mod` work on single numbers. They are run here on indices that broadcast instead.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from fusedops.internals.dispatch import tree_leaves
from fusedops.internals.graphs import FLEX_ATTENTION
from fusedops.patterns.capture.foreign import name_of
from fusedops.patterns.capture.shards import example
from fusedops.patterns.capture.vmapped import POINTWISE
from fusedops.patterns.graph.writes import erase_unused
from fusedops.refusal import expect

SPELLED = "spelled"  # the call's keyword for its `Spelling`, until the patterns have run
ON_NUMBERS = {*POINTWISE.split(), "truediv", "div", "tanh", "exp", "exp2", "pow", "float", "masked_fill", "item"}
WHOLE_SEQUENCE = 1 << 30  # the block size of the mask that stands for none

Spelling = tuple[Tensor, Tensor]  # the scores, made from a product that stands for the scaled q @ k.mT, and the mask


def spell_out(module: GraphModule, call: Node, args: Any) -> Spelling:
    q, k, _v, _score_mod, block_mask, _scale, _options, score_inputs, mask_inputs = args
    nodes: Any = call.args
    score_mod, mask_mod = (getattr(module, node.target) for node in (nodes[3], nodes[4][-1]))
    sizes = [*q.shape[:3], k.shape[2]]
    places = [
        torch.arange(size, dtype=torch.int32, device=q.device).view([-1 if axis == own else 1 for axis in range(4)])
        for own, size in enumerate(sizes)
    ]
    rows = torch.zeros(*sizes[:3], 1, dtype=torch.float32, device=q.device)
    product = (rows @ rows.new_zeros(1, sizes[3])).float()  # autocast may narrow it
    scores = _Broadcasting(score_mod, places).run(product, *places, *score_inputs)
    mask = _Broadcasting(mask_mod, places).run(*places, *mask_inputs)
    expect(isinstance(scores, Tensor) and isinstance(mask, Tensor) and mask.dtype == torch.bool)
    if block_mask[-3:-1] == (WHOLE_SEQUENCE, WHOLE_SEQUENCE) and nodes[4][2].target is torch.ones:
        return scores, mask
    return scores, _within_blocks(mask, block_mask, places)


def forget_spellings(graph: Graph) -> None:
    calls = graph.find_nodes(op="call_function", target=FLEX_ATTENTION)
    for call in calls:
        call.kwargs = {name: x for name, x in call.kwargs.items() if name != SPELLED}
    if calls:
        erase_unused(graph)


def _within_blocks(mask: Tensor, block_mask: Any, places: list[Tensor]) -> Tensor:
    """A block that is listed as full is seen whole, one that is listed as partial by the mask, and any other not."""
    partial_counts, partial_blocks, full_counts, full_blocks = block_mask[2:6]
    height, width = block_mask[-3:-1]
    rows, columns = places[2][0, 0] // height, places[3][0, 0] // width
    across = torch.arange((columns.shape[1] + width - 1) // width, device=mask.device)

    def listed(counts: Tensor, blocks: Tensor) -> Tensor:
        expect(blocks.dim() == 4)
        in_use = torch.arange(blocks.shape[-1], device=mask.device) < counts[..., None]
        return ((blocks[..., None] == across) & in_use[..., None]).any(-2)[:, :, rows, columns]

    shown = mask & listed(partial_counts, partial_blocks)
    return shown if full_counts is None else shown | listed(full_counts, full_blocks)


@dataclass(frozen=True)
class _Indexed:
    """A captured tensor, and the indices that its first axes have been given."""

    tensor: Tensor
    indices: tuple[Any, ...] = ()


class _Broadcasting(Interpreter):
    def __init__(self, module: GraphModule, places: list[Tensor]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.places = places

    def run_node(self, n: Node) -> Any:
        single = example(n)
        if n.op == "output":
            return tree_leaves(super().run_node(n))[0]
        if n.op == "placeholder":
            result = super().run_node(n)
            if not isinstance(single, Tensor) or single.dim():
                return _Indexed(result) if isinstance(single, Tensor) else result
            # With no axes, an integer would be promoted by another rule than among single numbers.
            return result if result.dim() or result.is_floating_point() else result.view(1, 1, 1, 1)
        expect(n.op.startswith("call_") and name_of(n).strip("_") in ON_NUMBERS)
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        if name_of(n).strip("_") in ("getitem", "index"):
            return self._index(*args)
        expect(not any(isinstance(x, _Indexed) for x in tree_leaves((args, kwargs))))
        result = super().run_node(n)
        if isinstance(single, Tensor):  # the kernel holds scores in fp32, whatever they were traced in
            is_wider = single.is_floating_point() and result.dtype == torch.float32
            expect(single.dim() == 0 and (result.dtype == single.dtype or is_wider))
        return result

    def _index(self, source: Any, index: Any) -> Any:
        expect(isinstance(source, _Indexed))
        indices = (*source.indices, *(index if isinstance(index, tuple | list) else [index]))
        expect(
            all(type(x) is int or (isinstance(x, Tensor) and x.dtype in (torch.int32, torch.int64)) for x in indices)
        )
        tensor = source.tensor
        if len(indices) < tensor.dim():
            return _Indexed(tensor, indices)
        for axis, each in reversed(list(enumerate(indices))):
            tensor = tensor.select(axis, each) if isinstance(each, int) else tensor
        varying = [x for x in indices if not isinstance(x, int)]
        axes = [axis for x in varying for axis, place in enumerate(self.places) if x is place]
        if len(axes) < len(varying) or axes != sorted(set(axes)):
            expect(all(x.dim() == 4 for x in varying))
            return tensor[tuple(varying)]
        # Read in its own order, the tensor needs no copy.
        for axis in range(4):
            tensor = tensor.narrow(axis, 0, self.places[axis].shape[axis]) if axis in axes else tensor.unsqueeze(axis)
        return tensor

"""A mask that nested `vmap`s make from a rule on single indices, as transformers has them, done by broadcasting.

Each level becomes one axis. The mask's band and its padding can then be read as in any other spelling.
"""

from typing import Any

import torch
from torch.fx import Node

from fusedops.internals.graphs import ADD_BATCH_AXIS, ENTER_TRANSFORM, LEAVE_TRANSFORM, REMOVE_BATCH_AXIS
from fusedops.patterns.capture.foreign import is_wrapped, name_of
from fusedops.patterns.capture.shards import example

# On single numbers these are the same, whether vmap or broadcasting repeats them.
POINTWISE = """and or xor invert not logical_and logical_or logical_not bitwise_and bitwise_or bitwise_not
    lt le gt ge eq ne add sub rsub mul neg abs mod remainder floordiv floor_divide minimum maximum clamp where
    to bool long new_ones new_zeros getitem index"""
ENTER, LEAVE = f"_vmap{ENTER_TRANSFORM}", f"_vmap{LEAVE_TRANSFORM}"
WRAP, UNWRAP = ADD_BATCH_AXIS, REMOVE_BATCH_AXIS


class ScalarVmap:
    def __init__(self, region: list[Node]) -> None:
        self.levels = sum(name_of(node) == ENTER for node in region)
        self.depth = 0

    @staticmethod
    def of(region: list[Node]) -> "ScalarVmap | None":
        steps = [name for name in map(name_of, region) if name.endswith((ENTER_TRANSFORM, LEAVE_TRANSFORM))]
        nested = steps == [ENTER] * (len(steps) // 2) + [LEAVE] * (len(steps) // 2)
        return ScalarVmap(region) if nested and all(map(_fits, region)) else None

    def takes(self, node: Node) -> bool:
        """The other nodes run as they are."""
        return name_of(node) in (ENTER, WRAP, UNWRAP, LEAVE, "lazy_load_decompositions")

    def run(self, node: Node, args: Any) -> Any:
        name = name_of(node)
        self.depth += (name == ENTER) - (name == LEAVE)
        if name == WRAP:
            return args[0][(None,) * (self.depth - 1) + (slice(None),) + (None,) * (self.levels - self.depth)]
        if name == UNWRAP:
            x, _, size, _ = args
            x = x[(None,) * (self.levels - x.dim())]
            return x.expand([size if axis == self.depth - 1 else -1 for axis in range(self.levels)])
        return self.depth if name == ENTER else None


def _fits(node: Node) -> bool:
    name, result = name_of(node), example(node)
    operands = [x for x in map(example, node.all_input_nodes) if isinstance(x, torch.Tensor)]
    if name == ENTER:
        return node.args[1] == "error"  # so nothing in it is random
    if name == WRAP:
        return bool(node.args[1] == 0) and not is_wrapped(operands[0]) and operands[0].dim() == 1
    if name == UNWRAP:
        from_inner = any(name_of(x) == UNWRAP for x in node.all_input_nodes)
        return bool(node.args[3] == 0) and (from_inner or operands[0].dim() == 0)
    if any(name_of(x) == UNWRAP for x in node.all_input_nodes):
        return False
    if not any(map(is_wrapped, operands)):
        return True
    # In other types, a tensor with no axes would be promoted by another rule than one with some.
    exact = all(x.dtype in (torch.bool, torch.int64) for x in operands)
    return name.strip("_") in POINTWISE.split() and is_wrapped(result) and result.dim() == 0 and exact

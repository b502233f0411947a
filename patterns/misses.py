"""Turns a refusal into a line of the report."""

import re

from torch.fx import Node

from fusedops.refusal import Limit, Refusal
from fusedops.report import NearMiss


def near_miss(family: str, refusal: Refusal, anchor: Node | None = None) -> NearMiss:
    node = anchor or refusal.at
    module, line = _place(node) if node else ("", "")
    return NearMiss(family, refusal.reason, refusal.advice, module, line, isinstance(refusal, Limit))


def _place(node: Node) -> tuple[str, str]:
    """The node's module path, and the innermost line of source outside torch's own layers."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    module = re.sub(r"\._modules\['([^']*)'\]", r".\1", paths[-1]) if paths else ""
    module = re.sub(r"^[LG]\[[^.]*\.?", "", module)  # Dynamo starts from the variable that held the model
    lines = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [f"{file}:{line}" for file, line in lines if "/torch/nn/" not in file]
    return module, own[-1] if own else ""

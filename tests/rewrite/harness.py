"""Runs a function eagerly and rewritten, and compares the numbers, the strides and the counts."""

import copy

import torch
from torch.utils._pytree import tree_leaves

from fusedops import Report, patterns
from fusedops.internals.patches import mend_transformers
from fusedops.options import Options
from fusedops.report import FAMILIES
from tests.accuracy import assert_accurate, widen


class Rewritten:
    """A backend that runs the rewritten graph as it is. It is far quicker than Inductor, and hides no mistake."""

    def __init__(self, **options):
        self.options, self.report, self.graphs = Options(**options), Report(), []
        mend_transformers()

    def __call__(self, module, _inputs, **_mode):
        self.report.add(patterns.rewrite(module, self.options))
        module.graph.lint()
        module.recompile()
        self.graphs.append(module.graph)
        return module.forward

    def __deepcopy__(self, memo):
        """`generate` copies its settings, the backend among them."""
        return self

    def calls(self, name):
        return [node for graph in self.graphs for node in graph.nodes if f".{name}." in str(node.target)]

    def norms(self):
        return [node for op in ("_norm", "_add_norm", "_linear_norm", "_linear_add_norm") for node in self.calls(op)]


def check(function, *inputs, skipped=None, dynamic=False, **counts):
    """`counts` are the families that must fuse. `skipped` is part of a reason that the report must give."""
    torch.compiler.reset()
    backend = Rewritten()
    ours, eager, exact = copy.deepcopy(inputs), copy.deepcopy(inputs), widen(copy.deepcopy(inputs))
    actual = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)(*ours)
    expected = function(*eager)

    assert backend.report.fused == dict.fromkeys(FAMILIES, 0) | counts, str(backend.report)
    reasons = [str(miss) for miss in backend.report.skipped]
    assert any(skipped in reason for reason in reasons) if skipped else not reasons, reasons
    floats = [
        [x for x in tree_leaves(each) if torch.is_tensor(x) and x.is_floating_point()] for each in (ours, eager, exact)
    ]
    assert_accurate((actual, floats[0]), (expected, floats[1]), (function(*exact), floats[2]))
    for x, y in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), y.stride(), strict=True))
    return backend


def wide(x):
    """`x.float()`, which leaves the fp64 reference in fp64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def launches(function, *args, **kwargs):
    """The result, and how often each family's ops really ran. Stock attention must not run."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function(*args, **kwargs)
    names = [event.name for event in profile.events() if event.name.startswith("fusedops::")]
    assert not any("scaled_dot_product" in event.name for event in profile.events())
    return result, {family: sum(name.endswith(family) for name in names) for family in FAMILIES}


def assert_all_ran(ran, counts):
    """Joined q, k and v projections are linear ops too."""
    assert ran | {"linear": 0} == counts | {"linear": 0} and ran["linear"] >= counts["linear"], ran

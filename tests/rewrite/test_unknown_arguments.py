"""No argument of any op vanishes: each join, and the packer, carries it over or refuses.

Each op is also given an argument that does not exist yet, which every step must refuse.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fusedops import patterns
from fusedops.ops.call import DECLARED, Call
from fusedops.options import Options
from fusedops.patterns import pipeline
from fusedops.patterns.graph.edit import Editor
from fusedops.patterns.graph.layout import evaluate
from fusedops.patterns.graph.nodes import aten, is_ours
from fusedops.patterns.linear import plain, with_rotary
from fusedops.refusal import Refusal
from tests.arguments import MARK, NEW, give_new_argument, mark_for

WIDTH = 128


def unset_arguments(call):
    return [name for name in call.defaults if name not in call.set_arguments()]


def projections(x, weights, cos, sin, gain, layer=None):
    def rotate(y):
        a, b = F.rms_norm(y, [64], gain, 1e-6).chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    layer = layer or partial(F.linear, x)
    q, k, v = (layer(weight).unflatten(-1, (2, 64)).transpose(1, 2) for weight in weights[:3])
    return rotate(q), rotate(k), v


def routed(op, x, weights):
    tokens, up, down = x.flatten(0, 1), weights[0].view(4, 32, WIDTH), weights[1][:64].view(4, WIDTH, 16)
    shares, indices = tokens[:, :4].topk(2)
    return op(tokens, indices, shares, up, down).view_as(x)


def prefill(x, weights, cos, sin, gain, real, labels):
    y = F.scaled_dot_product_attention(*projections(x, weights, cos, sin, gain), real[:, None, None])
    x = F.linear(y.transpose(1, 2).flatten(2), weights[3]) + x
    h = F.gelu(F.linear(F.layer_norm(x, [WIDTH]), weights[4]))
    h = h + routed(torch.ops.fusedops.experts, h, weights) + routed(torch.ops.fusedops._experts, x, weights)
    logits = F.linear(F.layer_norm(F.linear(h, weights[3]) + x, [WIDTH]), torch.cat(weights))
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def decode(x, weights, cos, sin, gain, keys, values, count):
    x = F.linear(x, weights[3]) + x
    q, k, v = projections(F.rms_norm(x, [WIDTH], weights[4][0], 1e-6), weights, cos, sin, gain)
    slots = torch.arange(1) + count
    count.add_(1)
    keys.index_copy_(2, slots, k)
    values.index_copy_(2, slots, v)
    return F.scaled_dot_product_attention(q, keys, values), x


def mixed_precision(x, weights):
    with torch.autocast("cpu"):
        h = F.layer_norm(x + x.sin(), [WIDTH])
        return F.gelu(F.linear(F.layer_norm(F.gelu(F.linear(h, weights[0])) + h, [WIDTH]), weights[1]))


def quantised(x, numbers, scale, cos, sin, gain):
    weights, y = [each.float() * scale for each in numbers], F.rms_norm(x, [WIDTH])
    rounded = (y / (y.abs().amax(-1, keepdim=True) / 448)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return *projections(x, weights, cos, sin, gain), F.gelu(F.linear(x, weights[3])), rounded


def adapted(x, weights, cos, sin, gain):
    adapters = iter(weights[4].chunk(4))

    def layer(weight):
        return F.linear(x, weight) + F.linear(x, a := next(adapters)) @ a

    return *projections(x, weights, cos, sin, gain, layer), F.gelu(layer(weights[3]))


def two_streams(x, weights, cos, sin):
    def rotate(y):
        a, b = y.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def heads(tokens, weight):
        return F.linear(tokens, weight).unflatten(-1, (2, 64)).transpose(1, 2)

    text, image = x[:, :9] * 2, x[:, 9:] * 2
    q, k, v = (torch.cat([heads(text, weight), heads(image, weight)], 2) for weight in weights[:3])
    wide = torch.cat([F.linear(x, weights[3]), F.gelu(F.linear(x, weights[4]))], -1)
    a, b = F.rms_norm(x, [WIDTH], weights[0][0], 1e-6).unflatten(-1, (2, 64)).unflatten(-1, (32, 2)).unbind(-1)
    across = torch.stack([a * cos[:, None] - b * sin[:, None], b * cos[:, None] + a * sin[:, None]], -1).flatten(-2)
    return rotate(q), rotate(k), v * 2, F.silu(F.linear(wide, torch.cat(weights[:2], 1))), across


def program(name):
    length = 1 if name == "decode" else 20
    x, weights = torch.randn(2, length, WIDTH), [torch.randn(WIDTH, WIDTH) for _ in range(5)]
    rotation = torch.randn(length, 32), torch.randn(length, 32), torch.randn(64)
    if name == "decode":
        return decode, (x, weights, *rotation, torch.zeros(2, 2, 9, 64), torch.zeros(2, 2, 9, 64), torch.tensor(3))
    if name == "quantised":
        return quantised, (x, [each.to(torch.int8) for each in weights], torch.rand(WIDTH, 1), *rotation)
    if name == "adapted":
        return adapted, (x, weights, *rotation)
    if name == "two streams":
        return two_streams, (x, weights, *rotation[:2])
    if name == "training":
        return mixed_precision, (x.requires_grad_(), weights)
    return prefill, (x, weights, *rotation, torch.ones(2, length, dtype=torch.bool), torch.zeros(2, length).long())


class Steps:
    """Runs the rewrite on one graph again and again, with a hook around each join and the packer."""

    def __init__(self, monkeypatch, module, options):
        self.module, self.options, self.hook = module, options, None
        join, pack = Editor.join, pipeline.skip_padding
        monkeypatch.setattr(
            Editor, "join", lambda *args: self.hook(args[2].__name__, args[0].graph, lambda: join(*args))
        )
        monkeypatch.setattr(pipeline, "skip_padding", lambda *args: self.hook("packer", args[1], lambda: pack(*args)))

    def run(self, hook):
        self.hook = hook
        patterns.rewrite(self.module, self.options, keep=False)

    def changed_calls(self):
        """For each step, one node of each op that it replaces or alters."""
        changed = {}

        def watch(step, graph, run):
            before = {node: Call.of(node) for node in graph.nodes if is_ours(node)}
            result = run()
            for node, call in before.items():
                if not is_kept(node, call):
                    changed.setdefault((step, type(call)), (node.name, call))
            return result

        self.run(watch)
        return changed

    def survives(self, wanted_step, node_name, name):
        """Sets this argument of this node, just before the step."""
        verdicts = []

        def spoil(step, graph, run):
            if step != wanted_step:
                return run()
            [node] = [node for node in graph.nodes if node.name == node_name]
            with pytest.MonkeyPatch.context() as patch:
                mark = give_new_argument(patch, DECLARED[node.target]) if name == NEW else set_argument(node, name)
                call = Call.of(node)
                try:
                    run()
                finally:
                    verdicts.append(is_kept(node, call) or (name != NEW and is_carried_over(graph, name, mark)))
            raise Refusal("the later steps need not run")

        self.run(spoil)
        return verdicts == [True]


def is_kept(node, call):
    """Other nodes may give it its tensors now, but the cache's slots are worked out as they were."""
    if node._erased:
        return False
    now = vars(Call.of(node))
    return all(now[name] is x for name, x in vars(call).items() if name == "slots" or not isinstance(x, torch.fx.Node))


def set_argument(node, name):
    call = Call.of(node)
    if (mark := mark_for(type(call), name)) is None:
        like = node.all_input_nodes[0]
        with node.graph.inserting_before(node):
            mark = node.graph.call_function(aten.full.default, ([1], MARK))
        mark.meta = node.meta | {"val": evaluate(aten.full.default, mark.args, {}, mode=like.meta["val"].fake_mode)}
    call.replace(**{name: mark}).write_to(node)
    return mark


def is_carried_over(graph, name, mark):
    """A number or a tensor may have another name in the new op."""
    arguments = [each for node in graph.nodes if is_ours(node) for each in vars(Call.of(node)).items()]
    return (name, mark) in arguments if mark is True else any(type(x) is type(mark) and x == mark for _, x in arguments)


# For each program, the steps that change one of our calls in it, and the ops of those calls.
PREFILL = {
    "join_head_norm": {"_norm", "_rotary"},
    "join_rotary": {"_rotary", "_sibling_linear"},
    "join_norm": {"_norm", "_add_norm"},
}
PER_TOKEN = {"_norm", "_add_norm", "_rotary", "_linear", "_sibling_linear", "experts", "_experts"}
CHANGES = {
    "prefill": PREFILL,
    "packed": PREFILL | {"packer": {*PER_TOKEN, "_flash_attention", "_attention_plan"}},
    "decode": {
        "join_head_norm": {"_norm", "_rotary"},
        "split_add_norm": {"_add_norm", "_linear"},
        "join_input_norm": {"_norm", "_sibling_linear"},
        "join_cache_update": {"_rotary"},
        "count_at_the_end": {"_cache_rotary"},
        "join_cache_rotary": {"_cache_rotary", "_sibling_linear"},
    },
    "quantised": {
        "join_head_norm": {"_norm", "_rotary"},
        "join_rotary": {"_rotary", "_sibling_linear"},
        "read_bytes": {"_linear", "_linear_rotary"},
        "join_rounding": {"_norm"},
    },
    "adapted": {
        "join_head_norm": {"_norm", "_rotary"},
        "join_rotary": {"_rotary", "_sibling_linear"},
        "read_adapters": {"_linear", "_linear_rotary"},
    },
    "two streams": {
        "turn_each_piece": {"_rotary"},
        "join_rotary": {"_rotary", "_sibling_linear"},
        "join_row_norm": {"_norm", "_rotary"},
        "read_in_place": {"_linear"},
        "write_in_place": {"_linear_rotary"},
    },
    "training": {"narrow_result": {"_norm"}, "copy_result": {"_norm"}},
}


@pytest.mark.parametrize("name", CHANGES)
def test_joins_and_the_packer(monkeypatch, name):
    monkeypatch.setattr(with_rotary, "runs_on_hopper", lambda _: True)
    monkeypatch.setattr(plain, "_runs_on_our_products", lambda _: True)
    monkeypatch.setattr(plain, "folds_norms", lambda _: name == "decode")
    monkeypatch.setitem(plain.FEW_ROWS, "cpu", range(1, 17))
    if name == "two streams":
        monkeypatch.setattr(plain, "runs_on_hopper", lambda _: True)
        monkeypatch.setattr(plain, "SMALL_RESULT", 0)
        monkeypatch.setitem(plain.FEW_ROWS, "cpu", range(1, 2))
    changes, lost = {}, []

    def backend(module, _inputs):
        steps = Steps(monkeypatch, module, Options(skip_padding=name == "packed"))
        for (step, kind), (node_name, call) in steps.changed_calls().items():
            changes.setdefault(step, set()).add(kind.op_name)
            arguments = (NEW, *unset_arguments(call))
            lost.extend((step, kind.op_name, each) for each in arguments if not steps.survives(step, node_name, each))
        return module.forward

    function, inputs = program(name)
    torch.compiler.reset()
    with torch.set_grad_enabled(name == "training"):
        torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    assert not lost
    assert changes == CHANGES[name]


def test_every_step_that_starts_from_one_of_our_ops_is_walked():
    ours = {kind.op for kind in DECLARED.values()}
    joins = {join.pattern.__name__ for join in (*pipeline.JOINS, *pipeline.LATE_JOINS) if ours & set(join.anchors)}
    assert joins | {"copy_result", "join_rounding", "write_in_place", "packer"} == {
        step for steps in CHANGES.values() for step in steps
    }
    per_token = {kind.op_name for kind in DECLARED.values() if kind.per_token}
    assert per_token == PER_TOKEN

"""A router's top-k on a GPU, where torch's takes two launches and the steps around it two more."""

import torch
from torch.fx import Node

from fusedops.ops.experts.calls import ChooseCall, ExpertsCall, ExpertSumCall
from fusedops.ops.library import native, type_number
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import (
    after_casts,
    arguments,
    aten,
    before_widening,
    calls,
    first,
    is_last_axis,
    is_plain,
    number_of,
    results_of,
    sole_user,
    value,
)
from fusedops.refusal import expect


def join_choice(edit: Edit, topk: Node) -> None:
    """weights, indices = topk(softmax(scores)); weights / weights.sum(-1)  ->  _experts_choose(scores)

    The softmax may come after the top-k instead, or be absent. Of equal scores the first wins, as in torch on a GPU.
    """
    named, results = arguments(topk), dict(results_of(topk))
    scores = named["self"]
    expect(
        any(topk.graph.find_nodes(op="call_function", target=kind.overload) for kind in (ExpertsCall, ExpertSumCall))
    )
    expect(named["largest"] and is_last_axis(named["dim"], scores) and len(results) == len(topk.users))
    chosen = number_of(named["k"])
    expect(1 <= chosen <= native.MAX_CHOSEN and number_of(value(scores).shape[-1]) <= native.MAX_EXPERTS)
    expect(is_worth_it(edit.start(topk)))

    weights, softmax, normalise = results.get(0), False, False
    # In 16 bits a softmax makes ties of its own.
    if _is_softmax(scores) and value(scores).dtype == torch.float32 and sole_user(scores):
        scores, softmax = before_widening(first(scores)), True
        if weights and (divided := _divided_by_sum(weights)):
            weights, normalise = divided, True
    elif weights and (user := sole_user(after_casts(weights))) and _is_softmax(user):
        weights, softmax, normalise = user, True, True
    weights = weights and after_casts(weights)
    dtype = type_number(value(weights or scores).dtype)
    choice = ChooseCall(scores=scores, chosen=chosen, softmax=softmax, normalise=normalise, dtype=dtype).emit(edit)
    edit.replace({old: edit.item(choice, index) for index, old in enumerate([weights, results.get(1)]) if old})


def is_worth_it(card: native.Card | None) -> bool:
    """On the CPU a launch costs little, and torch breaks ties in another way."""
    return card is not None


def _is_softmax(node: Node) -> bool:
    return calls(node, aten.softmax) and is_last_axis(node.args[1], node)


def _divided_by_sum(weights: Node) -> Node | None:
    if len(weights.users) != 2:
        return None
    total, divided = sorted(weights.users)
    if not calls(total, aten.sum) or not calls(divided, aten.div) or divided.args != (weights, total):
        return None
    named = arguments(total)
    fits = is_last_axis(named.get("dim"), weights) and named["keepdim"] and is_plain(divided) and sole_user(total)
    return divided if fits else None

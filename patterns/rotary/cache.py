"""The update of a static K/V cache: its writes go into the rotary launch, and its counters into one launch."""

from torch.fx import Node

from fusedops.internals.graphs import FOREACH_ADD
from fusedops.ops.rotary.calls import CacheRotaryCall, RotaryCall
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import (
    arguments,
    aten,
    calls,
    first,
    is_plain,
    is_written,
    operands,
    results_of,
    same_shape,
    sole_user,
    value,
)
from fusedops.patterns.graph.writes import is_pure, storages
from fusedops.refusal import expect

COUNTS_TOKENS = "counts_tokens"
ROTATION = ("q", "k", "cos", "sin", "interleaved", "per_channel", "q_dtype", "q_gain", "k_gain", "eps", "gain_offset")


def join_cache_update(edit: Edit, rotary: Node) -> None:
    """q, k = _rotary(q, k); keys.index_copy_(2, slots, k); values.index_copy_(2, slots, v)  ->  _cache_rotary(...)"""
    results = dict(results_of(rotary))
    expect(len(results) == len(rotary.users) == 2)
    to_keys = expect(sole_user(results[1]))
    to_values = to_keys.next
    expect(_updates_a_cache(to_keys) and _updates_a_cache(to_values))
    (keys, _, slots, k), (values, _, v_slots, v) = (arguments(node).values() for node in (to_keys, to_values))
    call = RotaryCall.of(rotary)
    call.require_only(*ROTATION, "k_dtype")
    expect(k is results[1] and slots is v_slots and value(slots).dim() == 1 and value(slots).is_contiguous())
    expect(keys is not values and same_shape(value(keys).shape, value(values).shape))
    expect(value(keys).dtype == value(values).dtype and value(v).dtype == value(call.q).dtype)
    expect(not is_written(v, results[0], *rotary.all_input_nodes))
    expect(v is not results[0] and all(user > to_values for user in results[0].users))

    edit.start(to_values)
    rotation = {name: getattr(call, name) for name in ROTATION}  # the cache's type is k's
    joined = CacheRotaryCall(**rotation, v=v, k_cache=keys, v_cache=values, slots=slots).emit(edit)
    edit.replace({results[0]: joined})
    for update in (to_values, to_keys):
        update.replace_all_uses_with(first(update))
    edit.erase([to_values, to_keys])


def _updates_a_cache(node: Node) -> bool:
    """The cache must be a whole graph input: Inductor can lose the offset of a view that an op of ours writes."""
    return (
        calls(node, aten.index_copy_)
        and first(node).op == "placeholder"
        and value(node).dim() == 4
        and node.args[1] in (2, -2)
    )


def count_at_the_end(edit: Edit, joined: Node) -> None:
    """slots = arange(1) + count; count += 1; _cache_rotary(slots)  ->  _cache_rotary(count); ...; counts += 1

    transformers keeps a counter for each layer, which would cost each a launch between two of ours.
    """
    expect(not edit.enters_inference_mode)  # the end of the graph may lie outside it
    call = CacheRotaryCall.of(joined)
    call.require_only(*ROTATION, "v", "k_cache", "v_cache", "slots")
    slots = call.slots
    count = expect(next((b for a, b in operands(slots, aten.add) if _is_first_slot(a)), None))
    expect(isinstance(count, Node) and count.op == "placeholder" and sole_user(slots) is joined)
    expect(value(count).dim() == 0 and value(count).dtype == value(slots).dtype)
    expect(value(count).device == value(slots).device)
    *readers, step = sorted(count.users)
    expect(calls(step, aten.add_) and step.args == (count, 1) and is_plain(step) and not step.users)
    inputs = joined.graph.find_nodes(op="placeholder")
    aliases = [node for node in (*inputs, *readers) if storages(node) & storages(count)]
    expect(aliases == [count] and all(map(is_pure, readers)))

    edit.start(joined)
    joined.replace_input_with(slots, edit.emit(aten.unsqueeze.default, count, 0))
    edit.erase([slots])
    last = joined.graph.output_node().prev
    if last.meta.get(COUNTS_TOKENS) == value(count).device:
        last.args = ([*first(last), count], 1)
    else:
        with joined.graph.inserting_after(last):
            together = joined.graph.call_function(FOREACH_ADD.Scalar, ([count], 1))
        together.meta = step.meta | {"val": None, COUNTS_TOKENS: value(count).device}
    joined.graph.erase_node(step)


def _is_first_slot(argument: object) -> bool:
    return calls(argument, aten.arange) and argument.args == (1,) and not is_written(argument)

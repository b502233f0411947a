"""The update of a static K/V cache, taken into the rotary launch."""

from torch.fx import Node

from fusedops.ops.registry import ops
from fusedops.patterns.edit import Edit
from fusedops.patterns.nodes import arguments, aten, calls, first, is_written, results_of, same_shape, sole_user, value
from fusedops.patterns.refusal import expect


def join_cache_update(edit: Edit, rotary: Node) -> None:
    """q, k = _rotary(q, k); keys.index_copy_(2, slots, k); values.index_copy_(2, slots, v)  ->  _cache_rotary(...)"""
    results = dict(results_of(rotary))
    expect(len(results) == len(rotary.users) == 2)
    to_keys = expect(sole_user(results[1]))
    to_values = to_keys.next
    expect(_updates_a_cache(to_keys) and _updates_a_cache(to_values))
    (keys, _, slots, k), (values, _, v_slots, v) = (arguments(node).values() for node in (to_keys, to_values))
    named = arguments(rotary)
    expect(k is results[1] and slots is v_slots and value(slots).dim() == 1 and value(slots).is_contiguous())
    expect(keys is not values and same_shape(value(keys).shape, value(values).shape))
    expect(value(keys).dtype == value(values).dtype and value(v).dtype == value(named["q"]).dtype)
    expect(not is_written(v, results[0], *rotary.all_input_nodes))
    expect(v is not results[0] and all(user > to_values for user in results[0].users))

    edit.start(to_values)
    q, k, cos, sin, interleaved, per_channel, q_dtype, _, *norm = named.values()
    options = cos, sin, interleaved, per_channel, q_dtype, *norm
    joined = edit.emit(ops._cache_rotary.default, q, k, v, keys, values, slots, *options)
    edit.replace({results[0]: joined})
    for update in (to_values, to_keys):
        update.replace_all_uses_with(first(update))
    edit.erase([to_values, to_keys])


def _updates_a_cache(node: Node) -> bool:
    """Only a whole input will do: Inductor can lose the offset of a view that an op of ours writes."""
    return (
        calls(node, aten.index_copy_)
        and first(node).op == "placeholder"
        and value(node).dim() == 4
        and node.args[1] in (2, -2)
    )

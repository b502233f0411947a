"""The casts after a norm, taken into its launch."""

import torch
from torch.fx import Node

from fusedops.ops.library import TYPE_NUMBERS
from fusedops.ops.norm.calls import MODULATION, AddNormAndCopyCall, AddNormCall, NormCall
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.layout import evaluate
from fusedops.patterns.graph.nodes import aten, calls, first, is_cast, is_written, narrows, results_of, sole_user, value
from fusedops.refusal import expect

# The arguments of an RMSNorm that the rotary and linear kernels can take in.
PLAIN_RMS = ("x", "weight", "eps", "dtype", "weight_offset")
# None of these cares in which type the result is stored.
BEFORE_THE_STORE = (*PLAIN_RMS, "residual", "bias", "centered", "dropout_p", *MODULATION)


def norm_results(fused: Node) -> dict[int, Node]:
    """The norm is result 0, and the sum, if it is kept, result 1."""
    return dict(results_of(fused)) if calls(fused, AddNormCall.op) else {0: fused}


def narrow_result(_edit: Edit, fused: Node) -> None:
    """A norm whose readers all round it to one type, as linears do under autocast, gives that type at once."""
    call, y = NormCall.of(fused), expect(norm_results(fused).get(0))
    call.require_only(*BEFORE_THE_STORE)
    rounding = (
        (is_cast(user) and sole_user(y) is user) or (calls(user, aten.linear) and first(user) is y) for user in y.users
    )
    expect(value(y).dtype == torch.float32 and all(rounding))
    expect(not is_written(y, *y.users) and len(y.users) > 0)
    [dtype, *others] = {value(user).dtype for user in y.users}
    expect(not others and dtype != torch.float32)
    call.replace(dtype=TYPE_NUMBERS.index(dtype)).write_to(fused)
    tensor = evaluate(aten.to.dtype, (y, dtype), {})
    fused.meta["val"] = tensor if y is fused else (tensor, fused.meta["val"][1])
    y.meta["val"] = tensor


def copy_result(edit: Edit, fused: Node) -> None:
    """y = _add_norm(...), y.to(dtype)  ->  y, total, copy = _add_norm_and_copy(..., dtype)

    In training under autocast, the cast's launch would cost more than its work.
    """
    call, results = NormCall.of(fused), norm_results(fused)
    call.require_only(*BEFORE_THE_STORE)
    casts = [user for user in expect(results.get(0)).users if narrows(user)]
    expect(call.residual is not None and len({value(cast).dtype for cast in casts}) == 1)
    edit.start(fused)
    joined = call.to(AddNormAndCopyCall, copy_dtype=TYPE_NUMBERS.index(value(casts[0]).dtype)).emit(edit)
    new = {old: edit.item(joined, index) for index, old in results.items()}
    edit.replace(dict.fromkeys(casts, edit.item(joined, 2)) | new)

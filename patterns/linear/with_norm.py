"""A linear with the add and norm after it, as one op."""

from torch.fx import Node

from fusedops.internals.inductor import config
from fusedops.ops.linear.calls import LinearAddNormCall, LinearCall, LinearNormCall
from fusedops.ops.norm.calls import AddNormCall, NormCall
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import RESHAPES, aten, calls, first, results_of, same, value
from fusedops.patterns.linear.match import PRODUCTS, Projection, is_aligned, parameters_of, projection_behind
from fusedops.patterns.linear.plain import is_small
from fusedops.refusal import Refusal, expect


def join_norm(edit: Edit, norm: Node) -> None:
    """_norm(linear(x, weight, bias), residual)  ->  _linear_norm(x, weight, bias, residual), and so for _add_norm"""
    call, keeps_total = NormCall.of(norm), calls(norm, AddNormCall.op)
    call.require_only("x", "residual", "weight", "bias", "eps", "centered", "dtype", "weight_offset", "gate")
    expect(not (config.freezing or config.max_autotune or config.max_autotune_gemm))  # Inductor tunes the product
    terms = call.x, expect(call.residual)
    layers = {term: _projection(term) for term in terms}
    added, residual = terms if call.gate else sorted(terms, key=lambda term: (bool(layers[term]), term), reverse=True)
    layer = expect(layers[added])
    expect(is_aligned(layer) and added is not residual)
    expect(not (config.triton.cudagraphs and is_small(added)))  # a CUDA graph saves the host's time already
    results = results_of(norm) if keeps_total else [(0, norm)]
    dtype = value(layer.product).dtype
    expect(all(value(node).dtype == dtype for node in (residual, *(node for _, node in results))))
    expect(same(value(added).shape[-1], value(layer.product).shape[-1]))

    edit.start(norm)
    x = edit.cast(layer.x, dtype)
    if layer.reshapes:
        x = edit.emit(aten.reshape.default, x, edit.shape([*value(added).shape[:-1], value(x).shape[-1]]))
    weight, bias = parameters_of(edit, layer, dtype)
    joined = (LinearAddNormCall if keeps_total else LinearNormCall)(
        x=x,
        weight=weight,
        bias=bias,
        residual=residual,
        gain=call.weight,
        shift=call.bias,
        eps=call.eps,
        centered=call.centered,
        gain_offset=call.weight_offset,
        gate=call.gate,
    ).emit(edit)
    new = {old: edit.item(joined, index) if keeps_total else joined for index, old in results}
    edit.replace(new, [layer.product], Refusal("its product is read elsewhere too"))


def _projection(node: Node) -> Projection | None:
    """The linear behind the node, which is ATen's or, after an earlier join, ours."""
    if not calls(node, LinearCall.op):
        return projection_behind(node) if _is_whole(node) else None
    call = LinearCall.of(node)
    return Projection(node, call.x, call.weight, False, call.bias) if call.has_only("x", "weight", "bias") else None


def _is_whole(node: Node) -> bool:
    """Whether the node is a whole product rather than a slice, whose bounds would need a guard to be read."""
    return _is_whole(first(node)) if calls(node, *RESHAPES) else calls(node, *PRODUCTS, aten.add)

"""A linear with the add and norm after it, as one op."""

from torch._inductor import config
from torch.fx import Node

from fusedops.ops.registry import ops
from fusedops.patterns.edit import Edit
from fusedops.patterns.linear import PRODUCTS, Projection, is_aligned, parameters_of, projection_behind
from fusedops.patterns.nodes import RESHAPES, arguments, aten, calls, first, results_of, same, value
from fusedops.patterns.plain_linear import is_small
from fusedops.patterns.refusal import Refusal, expect


def join_norm(edit: Edit, norm: Node) -> None:
    """_norm(linear(x, weight, bias), residual)  ->  _linear_norm(x, weight, bias, residual), and so for _add_norm"""
    named, keeps_total = arguments(norm), calls(norm, ops._add_norm)
    expect(named["residual"] is not None and not named["dropout_p"])
    expect(not (config.freezing or config.max_autotune or config.max_autotune_gemm))  # they choose the product
    terms = named["x"], named["residual"]
    layers = {term: _projection(term) for term in terms}
    residual, added = sorted(terms, key=lambda term: (bool(layers[term]), term))
    layer = expect(layers[added])
    expect(is_aligned(layer) and added is not residual)
    expect(not (config.triton.cudagraphs and is_small(added)))  # only the host would gain
    results = results_of(norm) if keeps_total else [(0, norm)]
    dtype = value(layer.product).dtype
    expect(all(value(node).dtype == dtype for node in (residual, *(node for _, node in results))))
    expect(same(value(added).shape[-1], value(layer.product).shape[-1]))

    edit.start(norm)
    x = edit.cast(layer.x, dtype)
    if layer.reshapes:
        x = edit.emit(aten.reshape.default, x, edit.shape([*value(added).shape[:-1], value(x).shape[-1]]))
    options = (named[name] for name in ("weight", "bias", "eps", "centered", "weight_offset"))
    op = ops._linear_add_norm if keeps_total else ops._linear_norm
    joined = edit.emit(op.default, x, *parameters_of(edit, layer, dtype), residual, *options)
    new = {old: edit.item(joined, index) if keeps_total else joined for index, old in results}
    edit.replace(new, [layer.product], Refusal("its product is read elsewhere too"))


def _projection(node: Node) -> Projection | None:
    """An earlier join may have taken the product already."""
    if not calls(node, ops._linear):
        return projection_behind(node) if _is_whole(node) else None
    named = arguments(node)
    is_plain = named["activation"] == "none" and not any(named[name] for name in ("up_weight", "residual", "gain"))
    return Projection(node, named["x"], named["weight"], False, named["bias"]) if is_plain else None


def _is_whole(node: Node) -> bool:
    """Reading a slice's bounds would fix a dynamic size for nothing."""
    return _is_whole(first(node)) if calls(node, *RESHAPES) else calls(node, *PRODUCTS, aten.add)

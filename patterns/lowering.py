"""How Inductor calls the ops that the rewrite puts in."""

from functools import partial
from typing import Any

from torch._inductor.lowering import add_needs_realized_inputs, fallback_handler, make_fallback, register_lowering
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from fusedops.ops.registry import ops

# By default Inductor gives a custom op exactly the strides that tracing saw, by computing an input afresh for each
# call: rotary's tables once a layer, for one. These take any strides, so their inputs are computed once.
ANY_STRIDES = "_attention _packed_attention _rotary _cache_rotary"
IN_TRAINING = (
    "_attention_forward _attention_backward _add_norm_and_copy _norm_backward "
    "_linear_forward _linear_gradients _linear_backward _linear_activation_backward _linear_log_sums"
)
for _name in (*ANY_STRIDES.split(), *IN_TRAINING.split()):
    make_fallback(getattr(ops, _name).default, warn=False)

# So do these, and their results are fresh and dense whatever they are given.
DENSE_RESULTS = "_norm _add_norm _linear _sibling_linear _linear_rotary _linear_norm _linear_add_norm"


def _lower_unchecked(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Inductor would check each result's strides and alignment on every call, which a small model feels."""
    results = fallback_handler(op)(*args, **kwargs)
    for result in tree_leaves(results):
        result.data.data.skip_size_stride_alignment_checks = True
    return results


for _op in (getattr(ops, _name).default for _name in DENSE_RESULTS.split()):
    add_needs_realized_inputs(_op)
    register_lowering(_op, type_promotion_kind=None)(partial(_lower_unchecked, _op))


@register_lowering(ops._attention_rows.default, type_promotion_kind=None)
def _lower_rows(*arguments: Any) -> Any:
    """Inductor would otherwise record a CUDA graph, and hold on to it, for every number of rows that it meets."""
    V.graph.disable_cudagraphs_reason = "fusedops' skip_padding gives each batch its own number of rows"
    return fallback_handler(ops._attention_rows.default)(*arguments)

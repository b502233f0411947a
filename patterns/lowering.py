"""How Inductor calls the ops that the rewrite puts in."""

from typing import Any

from torch._inductor.lowering import fallback_handler, make_fallback, register_lowering
from torch._inductor.virtualized import V

from fusedops.ops.registry import ops

# By default Inductor gives a custom op exactly the strides that tracing saw, by computing an input afresh for each
# call: rotary's tables once a layer, for one. These take any strides, so their inputs are computed once.
ANY_STRIDES = (
    "_attention _packed_attention _rotary _cache_rotary _norm _add_norm _linear _sibling_linear _linear_rotary"
)
IN_TRAINING = (
    "_attention_forward _attention_backward _add_norm_and_copy _norm_backward "
    "_linear_forward _linear_gradients _linear_backward _linear_activation_backward _linear_log_sums"
)
for _name in (*ANY_STRIDES.split(), *IN_TRAINING.split()):
    make_fallback(getattr(ops, _name).default, warn=False)


@register_lowering(ops._attention_rows.default, type_promotion_kind=None)
def _lower_rows(*arguments: Any) -> Any:
    """Inductor would otherwise record a CUDA graph, and hold on to it, for every number of rows that it meets."""
    V.graph.disable_cudagraphs_reason = "fusedops' skip_padding gives each batch its own number of rows"
    return fallback_handler(ops._attention_rows.default)(*arguments)

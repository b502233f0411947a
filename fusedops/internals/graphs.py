"""FX graphs, and the private calls that stand in them."""

import torch
from torch.autograd.grad_mode import _enter_inference_mode
from torch.fx import Graph, Node

UNSAFE_VIEW = torch.ops.aten._unsafe_view
CONJUGATES = (torch.ops.aten.conj, torch.ops.aten._conj)
TO_COPY = torch.ops.aten._to_copy
SAFE_SOFTMAX = torch.ops.aten._safe_softmax  # a row of -inf gives zeros
INNER_SOFTMAXES = (torch.ops.aten._softmax, SAFE_SOFTMAX)
FOREACH_ADD = torch.ops.aten._foreach_add_
ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata
ENCODER_LAYER = torch._transformer_encoder_layer_fwd
GROUPED_MM = torch.ops.aten._grouped_mm
SCALED_MM, SCALED_MM_V2, INT_MM = torch.ops.aten._scaled_mm, torch.ops.aten._scaled_mm_v2, torch.ops.aten._int_mm
FLEX_ATTENTION = torch.ops.higher_order.flex_attention
ENTER_INFERENCE_MODE = _enter_inference_mode
AUTOCAST_CALLS = (torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast)

# The calls that Dynamo and export make of torch.func, by name. The first two follow a transform's own name.
ENTER_TRANSFORM, LEAVE_TRANSFORM = "_increment_nesting", "_decrement_nesting"
ADD_BATCH_AXIS, REMOVE_BATCH_AXIS = "_add_batch_dim", "_remove_batch_dim"


def is_erased(node: Node) -> bool:
    return node._erased


def end_of(graph: Graph) -> Node:
    """The marker that follows the last node, and comes before the first."""
    return graph._root

"""The dispatcher, schemas and autograd. This imports nothing that `import torch` has not."""

import operator
from functools import partial
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad, profiler
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as _is_wrapper
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FunctionalTensorMode", "HigherOrderOperator", "OpOverload", "tree_leaves", "tree_map_only"]

KeySet = torch._C.DispatchKeySet
PYTHON_KEY = torch._C.DispatchKey.Python
AFTER_AUTOGRAD, below_autograd = torch._C._after_autograd_keyset, torch._C._AutoDispatchBelowAutograd
AFTER_VERSION_COUNT, below_version_count = (
    torch._C._after_ADInplaceOrView_keyset,
    torch._C._AutoDispatchBelowADInplaceOrView,
)

no_autocast = torch._C._DisableAutocast
is_any_autocast_on = torch._C._is_any_autocast_enabled
no_torch_function = torch._C.DisableTorchFunction
keeping_dispatch_keys = torch._C._PreserveDispatchKeyGuard
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
is_inside_torch_func = torch._C._are_functorch_transforms_active
is_wrapped_by_torch_func = torch._C._functorch.is_functorch_wrapped_tensor
is_view = torch.Tensor._is_view
foreach_copy = torch._foreach_copy_


def schema_of(op: Any) -> Any:
    return op._schema


def without_python(op: Any) -> Any:
    """The op's own binding, which saves a frame on each call."""
    return op._op


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def skipping(key: str) -> Any:
    """Gives a function that makes a context in which this dispatch key is skipped."""
    return partial(torch._C._ExcludeDispatchKeyGuard, KeySet(getattr(torch._C.DispatchKey, key)))


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def local_part(sharded: Any) -> torch.Tensor:
    """Of a DTensor, with no call that a tracer or autograd would record."""
    return sharded._local_tensor


def new_dynamic_size() -> Any:
    """For a fake. The public function of this name refuses, unless Dynamo was told beforehand to expect such sizes."""
    size = torch.library.get_ctx()._shape_env.create_unbacked_symint()
    torch.fx.experimental.symbolic_shapes._constrain_range_for_size(size, min=0)
    return size


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """Those that a subclass wraps, as a quantised weight does. None for a plain tensor."""
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]] if _is_wrapper(tensor) else []


def base_in_graph(x: Any) -> Any:
    """The tensor that a traced one was cut from while tracing, or else itself."""
    from torch._higher_order_ops.auto_functionalize import get_base

    base = get_base(x)
    return x if base is None else base


def has_own_storage(x: Any) -> bool:
    """Of a tensor being functionalised: whether it is an input or a product, perhaps written since by an op like ours.

    Inductor may remove what made any other, such as a slice's clone, and then write it as if it had no offset.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    aten, mode = torch.ops.aten, get_proxy_mode()
    if not (slot := mode and get_proxy_slot(x.from_functional(), mode.tracer, None)):
        return False
    node: Any = slot.proxy.node
    while node.target in (operator.getitem, aten.view.default, aten._unsafe_view.default):
        node = node.args[0]
    makers = torch.ops.higher_order.auto_functionalized_v2, aten.mm.default, aten.addmm.default
    return node.op == "placeholder" or node.target in makers or getattr(node.target, "namespace", "") == "fusedops"

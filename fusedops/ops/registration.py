"""Tells torch what a declaration says: the op's fake, its autocast and its autograd kernel."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusedops.internals import dispatch
from fusedops.internals.dispatch import AFTER_AUTOGRAD, PYTHON_KEY, KeySet, below_autograd
from fusedops.internals.patches import mend_inductor
from fusedops.ops.library import library
from fusedops.ops.sharding import call_on_shards, has_shards
from fusedops.ops.traits import Autocast

if TYPE_CHECKING:
    from fusedops.ops.call import Call

AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


def register(kind: type["Call"], is_differentiable: bool) -> None:
    """A private op gets no autograd kernel, which would cost more than its call. The rewrite uses its `Gradient`."""
    if not dispatch.has_kernel(f"fusedops::{kind.op_name}", "CompositeImplicitAutograd"):
        _register_fake(kind)
    for device, key in AUTOCAST_KEYS.items():
        if kind.autocast and (not kind.autocast.like or dispatch.has_kernel(f"aten::{kind.autocast.like}", key)):
            _register_autocast(kind, kind.autocast, device)
    if is_differentiable:
        _register_autograd(kind)


def require_one_device(name: str, call: "Call") -> None:
    devices = sorted({str(x.device) for argument, x in call.tensors().items() if argument not in call.on_host})
    if len(devices) > 1:
        raise ValueError(f"{name}: the tensors are on {' and '.join(devices)}, but must be on one device")


def needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in values)


def is_plain_eager(x: Tensor) -> bool:
    """Whether nothing but autograd and autocast stands between a public op and its kernel."""
    is_transformed = dispatch.is_in_forward_mode() or dispatch.is_inside_torch_func() or torch.jit.is_tracing()
    return type(x) is Tensor and not is_transformed


def is_plain_inference(x: Tensor) -> bool:
    """Whether a public op's autograd and autocast kernels would only pass a call without dropout on."""
    return not torch.is_grad_enabled() and not dispatch.is_any_autocast_on() and is_plain_eager(x)


def refuse_transforms(name: str, args: Sequence[Any]) -> None:
    """Forward-mode AD would otherwise get a tangent of zeros."""
    if dispatch.is_in_forward_mode() and any(
        forward_ad.unpack_dual(x).tangent is not None for x in args if isinstance(x, Tensor)
    ):
        raise NotImplementedError(f"fusedops.{name} has no forward-mode derivative")
    if dispatch.is_inside_torch_func() and needs_gradient(*args):
        raise NotImplementedError(f"fusedops.{name} has no gradient under torch.func: use backward() or autograd.grad")


def _register_fake(kind: type["Call"]) -> None:
    def fake(*args: Any) -> Any:
        # A call with one weight still on the meta device lands here too, and must not pass for a real result.
        require_one_device(kind.op_name, call := kind.bind(*args))
        mend_inductor()  # every compile comes by here, with any backend
        return call.fake()

    torch.library.register_fake(kind.overload, fake, lib=library)


def _register_autocast(kind: type["Call"], rule: Autocast, device: str) -> None:
    without_autocast = dispatch.skipping(AUTOCAST_KEYS[device])

    def kernel(*args: Any) -> Any:
        with without_autocast():
            return rule.run(kind.bind(*args), device)

    library.impl(kind.op_name, kernel, AUTOCAST_KEYS[device])


def _register_autograd(kind: type["Call"]) -> None:
    """Dropout takes the gradient's path even where none is needed, so that a tracer sees its seed drawn."""
    rate = [*kind.defaults, "dropout_p"].index("dropout_p")

    def kernel(keys: KeySet, *args: Any) -> Any:
        refuse_transforms(kind.op_name, args)
        if keys.has(PYTHON_KEY) and has_shards(args):
            return call_on_shards(kind.bind(*args))
        if needs_gradient(*args) or (rate < len(args) and 0 < args[rate] <= 1):
            return kind.bind(*args).with_gradient()
        with below_autograd():
            return kind.overload.redispatch(keys & AFTER_AUTOGRAD, *args)

    library.impl(kind.op_name, kernel, "Autograd", with_keyset=True)

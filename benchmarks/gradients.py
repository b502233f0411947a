"""A training step's loss and gradients, against eager's in fp32."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fusedops.cli.measure import relative_error

BF16_STEP = 2.0**-7


def check(step: Callable[[], Tensor], model: Any, widen: Callable[[], Any], inputs: dict[str, Any]) -> dict[str, Any]:
    """The error of one more step's loss, and of each kind of parameter's gradients. `widen` gives the model in fp32.

    No two contenders draw the same masks, so a model with dropout takes this step without it, which compiles again.
    """
    model.train(not any(isinstance(module, torch.nn.Dropout) and module.p for module in model.modules()))
    loss, exact = step(), widen()
    model.train()
    exact.gradient_checkpointing_enable()  # to fit beside the contenders
    exact_loss = exact(**inputs).loss
    exact_loss.backward()
    return {"error": relative_error(loss, exact_loss.detach()), "gradient_errors": _errors_by_kind(model, exact)}


def _errors_by_kind(model: Any, exact: Any) -> dict[str, float]:
    """A kind is one parameter in every layer. In a norm over all kinds, a wrong bias would hide behind the weights."""
    norms: dict[str, list[Tensor]] = defaultdict(list)
    for (name, actual), expected in zip(model.named_parameters(), exact.parameters(), strict=True):
        if expected.grad is not None:
            difference = expected.grad if actual.grad is None else expected.grad - actual.grad
            norms[re.sub(r"\.\d+\.", ".*.", name)].append(torch.stack([difference.norm(), expected.grad.norm()]))
    totals = {kind: torch.stack(pairs).norm(dim=0) for kind, pairs in norms.items()}
    return {kind: float(error / size) for kind, (error, size) in totals.items() if error}


def fault(errors: Mapping[str, float], eager: Mapping[str, float]) -> str | None:
    """Names a kind whose error is over twice eager's, plus one rounding step."""
    for kind, error in errors.items():
        peer = eager.get(kind, 0.0)
        # A gradient that is zero but for rounding, like that of the keys' bias, only has to be a number.
        allowed = 2 * peer + BF16_STEP if peer < 1 else float("inf")
        if not error <= allowed:
            return f"the gradient of {kind} has an error of {error:.1e}, where eager's has {peer:.1e}"
    return None

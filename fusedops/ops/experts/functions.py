"""The experts of a mixture-of-experts layer. Routing stays outside."""

from torch import Tensor

from fusedops.ops.library import ops
from fusedops.ops.linear import Activation


def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = "silu",
    interleaved: bool = False,
    limit: float = 0.0,
    up_offset: float = 0.0,
) -> Tensor:
    """Each token's weighted sum of `down(activation(gate) * (up + up_offset))` over its chosen experts.

    Args:
        x: `[tokens, width]`.
        indices: int64 or int32 `[tokens, chosen]`. One that names no expert adds nothing.
        weights: `[tokens, chosen]`, of any floating-point type.
        gate_up_weight: `[experts, 2 * inner, width]`, gate first. With `inner` rows there is no `up`.
        down_weight: `[experts, width, inner]`. Either weight may be a transposed view.
        gate_up_bias: `[experts, 2 * inner]`.
        down_bias: `[experts, width]`.
        activation: As `linear` takes it.
        interleaved: The rows of gate and up alternate.
        limit: If not zero, the gate is first clamped from above, and `up` on both sides.
        up_offset: Added to `up` after that.

    Returns:
        `[tokens, width]`.
    """
    layers = gate_up_weight, down_weight, gate_up_bias, down_bias
    return ops.experts.default(x, indices, weights, *layers, activation, interleaved, limit, up_offset)

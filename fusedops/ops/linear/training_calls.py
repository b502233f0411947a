"""The ops that only the products' gradients call."""

from torch import Tensor

from fusedops.ops.call import Call, Operand
from fusedops.ops.linear.calls import GatedLayer, empty_product
from fusedops.ops.traits import Lowering


class LinearForwardCall(GatedLayer, op="_linear_forward"):
    """Gives the result, the value before the activation, and the up product."""

    lowering = Lowering.ANY_STRIDES

    def fake(self) -> tuple[Tensor, ...]:
        up = empty_product(self.x, None if self.up_weight is None else self.weight)
        return super().fake(), super().fake(), up


class LinearGradientsCall(Call, op="_linear_gradients"):
    """Gives the gradients of x, the weight and the bias. The first needs `weight`, and the last `for_bias`."""

    dy: Operand
    x: Operand
    weight: Operand | None
    for_bias: bool

    lowering = Lowering.ANY_STRIDES

    def fake(self) -> tuple[Tensor, ...]:
        empty, outputs = self.dy.new_empty, self.dy.shape[-1]
        dx = empty(0 if self.weight is None else self.x.shape)
        return dx, empty(outputs, self.x.shape[-1]), empty(outputs if self.for_bias else 0)


class InputGradientCall(Call, op="_linear_backward"):
    """dy0 @ weight0 + dy1 @ weight1 + ..."""

    dy0: Operand
    weight0: Operand
    dy1: Operand
    weight1: Operand
    dy2: Operand | None = None
    weight2: Operand | None = None
    dy3: Operand | None = None
    weight3: Operand | None = None

    lowering = Lowering.ANY_STRIDES

    def fake(self) -> Tensor:
        return self.dy0.new_empty(self.dy0.shape[0], self.weight0.shape[1])


class ActivationBackwardCall(Call, op="_linear_activation_backward"):
    """Gives the gradients of `before` and `up`, and of their biases as asked.

    With a weight, the result's gradient is the matrix `dy @ weight + dy1 @ weight1`.
    """

    dy: Operand
    before: Operand
    up: Operand | None = None
    activation: str
    for_bias: bool = False
    for_up_bias: bool = False
    weight: Operand | None = None
    dy1: Operand | None = None
    weight1: Operand | None = None

    lowering = Lowering.ANY_STRIDES

    def fake(self) -> tuple[Tensor, ...]:
        empty, shape = self.before.new_empty, self.before.shape
        sums = (empty(shape[-1] if wanted else 0) for wanted in (self.for_bias, self.for_up_bias))
        return empty(shape), empty(0 if self.up is None else shape), *sums

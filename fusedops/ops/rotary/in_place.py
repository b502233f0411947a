"""`rotary_`, which writes q and k in place."""

from typing import Any

from fusedops.internals import dispatch
from fusedops.ops.call import Operand
from fusedops.ops.library import library
from fusedops.ops.registration import needs_gradient
from fusedops.ops.rotary.calls import PublicRotaryCall, Rotation
from fusedops.ops.writes import register_writes


class InPlaceRotaryCall(Rotation, op="rotary_"):
    k: Operand

    def fake(self) -> None:
        return None


def _refuse_gradients(keys: dispatch.KeySet, *args: Any) -> None:
    if needs_gradient(*args):
        raise RuntimeError("rotary_: an input requires a gradient, which a write in place would lose: use no_grad()")
    with dispatch.below_autograd():
        InPlaceRotaryCall.overload.redispatch(keys & dispatch.AFTER_AUTOGRAD, *args)


def _rotate_and_copy_back(mode: Any, call: Any) -> None:
    with mode:
        for target, result in zip((call.q, call.k), call.to(PublicRotaryCall).run(), strict=True):
            target.copy_(result)


register_writes(InPlaceRotaryCall, ("q", "k"), _rotate_and_copy_back)
library.impl("rotary_", _refuse_gradients, "Autograd", with_keyset=True)

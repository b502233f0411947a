"""Importing this shortens the text that Inductor gives a call of one of our ops.

Its own spells out the call's inputs, and theirs, which along a chain of our ops doubles with each layer. Before torch
2.13 it makes that text, wanted or not, at each op that it has no lowering for, and a deep model then never compiles.
"""

from torch._inductor.ir import FallbackKernel

_in_full = FallbackKernel.__str__


def _describe(call: FallbackKernel) -> str:
    if getattr(call.op_overload, "namespace", "") != "fusedops":
        return _in_full(call)
    return f"{call.op_overload}({', '.join(each.get_name() for each in call.inputs)})"  # type: ignore[union-attr]


FallbackKernel.__str__ = FallbackKernel.__repr__ = _describe  # type: ignore[method-assign, assignment]

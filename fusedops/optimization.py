"""`fusedops.optimize` and `fusedops.restore`."""

from typing import Any, TypeVar

from fusedops import discovery
from fusedops.linear_attention import leave_loops_untraced
from fusedops.options import Options

Model = TypeVar("Model")


def optimize(model: Model, /, **options: Any) -> Model:
    """Makes the model's usual methods fast, in place, and returns it. Each part compiles on its first call.

    It takes any module, or a pipeline of transformers or diffusers. The options are those of the backend.
    """
    from fusedops.part import Part  # it imports Inductor, which takes seconds

    found, parsed = discovery.find(model, "optimize"), Options.parse(options)
    for module, feeds_another in found.items():
        wanted = parsed.for_a_feeder() if feeds_another else parsed
        if part := Part.of(module):
            if part.options == wanted and part.is_installed():
                continue
            part.remove()
        Part(module, wanted).install()
    leave_loops_untraced(discovery.roots(model, "optimize"))
    if any(map(discovery.generates, found)):
        from fusedops.hf.generation import take_over_decoding  # it imports transformers

        take_over_decoding()
    return model


def restore(model: Model, /) -> Model:
    """Undoes `optimize` for the model and all that it holds, frees what `generate()` kept, and returns the model."""
    from fusedops.part import Part

    for root in discovery.roots(model, "restore"):
        for module in root.modules():
            if part := Part.of(module):
                part.remove()
    return model

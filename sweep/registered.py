"""One architecture with `attn_implementation="fusedops"` and no compile, against its own eager attention."""

from typing import Any

import torch

from fusedops.hf import NAME
from sweep import trial
from sweep.trial import Outcome


def _real_rows(results: list[torch.Tensor], mask: torch.Tensor | None) -> list[torch.Tensor]:
    """A padded token may see no key, and then the two differ as sdpa and eager do."""
    if mask is None:
        return results
    return [x[mask.bool()] for x in results if x.shape[:2] == mask.shape] or results[:1]


@torch.no_grad()
def run(architecture: str) -> Outcome:
    torch.manual_seed(0)
    try:
        model, inputs, _ = trial.runnable(architecture)
        results: dict[str, Any] = {}
        model.set_attn_implementation("eager")
        results["eager"] = trial.seeded(model, inputs)
    except Exception as error:
        return Outcome(architecture, "not built", trial.first_line(error))
    try:
        model.set_attn_implementation(NAME)
        with torch.profiler.profile() as profile:
            results[NAME] = trial.seeded(model, inputs)
    except Exception as error:
        return Outcome(architecture, "failed", trial.first_line(error))
    calls = sum(event.name == "fusedops::_differentiable_attention" for event in profile.events())
    worst = trial.worst_error(*(_real_rows(results[name], inputs.get("attention_mask")) for name in (NAME, "eager")))
    note = f"off by {worst:.1e}" if calls else "it is not on the attention interface"
    return Outcome(architecture, "right" if worst <= trial.TOLERANCE else "wrong", note, error=worst)

"""One architecture with our attention and experts registered and no compile, against its defaults or eager."""

import copy

import torch
import transformers as hf

from fusedops.hf import NAME
from sweep import trial
from sweep.errors import worst_error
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
        model, inputs, expected = trial.runnable(architecture)
    except Exception as error:
        return Outcome(architecture, "not built", trial.first_line(error))
    try:
        ours = hf.AutoModel.from_config(copy.deepcopy(model.config), attn_implementation=NAME).eval()
    except (KeyError, ValueError) as error:
        return Outcome(architecture, "not built", f"it takes no outside attention: {trial.first_line(error)}")
    try:
        ours.load_state_dict(model.state_dict())
        ours.set_experts_implementation(NAME)
        with torch.profiler.profile() as profile:
            actual = trial.seeded(ours, inputs)
    except NotImplementedError as error:
        return Outcome(architecture, "not built", trial.first_line(error))
    except Exception as error:
        return Outcome(architecture, "failed", trial.first_line(error))
    calls = sum(event.name == "fusedops::_flash_attention" for event in profile.events())
    model.set_attn_implementation("eager")  # sdpa drops a softcap, and some models are right only under sdpa
    references = expected, trial.seeded(model, inputs)
    actual, *others = (_real_rows(each, inputs.get("attention_mask")) for each in (actual, *references))
    worst = min(worst_error(actual, each) for each in others)
    note = f"off by {worst:.1e}" if calls else "it is not on the attention interface"
    return Outcome(architecture, "right" if worst <= trial.TOLERANCE else "wrong", note, error=worst)

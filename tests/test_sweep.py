import os

import torch

from sweep import trial
from sweep.limits import in_a_process


def die(_architecture):
    os._exit(1)


def test_an_architecture_whose_process_dies_has_failed():
    outcome = in_a_process((die, "bert"))
    assert (outcome.architecture, outcome.status) == ("bert", "failed")


def test_a_model_that_gives_only_integers_is_not_tried():
    def source(_architecture):
        yield lambda: torch.argmax, lambda _model: [{"input": torch.randn(3)}]

    outcome = trial.run("codes", source=source)
    assert outcome.status == "not built" and "no floating-point result" in outcome.note

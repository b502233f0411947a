import os

from sweep.limits import in_a_process


def die(_architecture):
    os._exit(1)


def test_an_architecture_whose_process_dies_has_failed():
    outcome = in_a_process((die, "bert"))
    assert (outcome.architecture, outcome.status) == ("bert", "failed")

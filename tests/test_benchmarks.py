"""The benchmarks' accuracy check can fail. Their speed is not tested."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as hf

import fusedops
from benchmarks import chart, contender, gradients, kernels, models, workloads
from benchmarks.result import Result, describe
from sweep.decoding import without_inductor

CPU = torch.device("cpu")
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 20000}


def tiny(name, architecture, layers=1, **changes):
    config = workloads.named(architecture, **SIZES, num_hidden_layers=layers)
    return replace(workloads.ALL[name], config=config, batch=2, length=16, **changes)


def run(monkeypatch, workload, *settings):
    monkeypatch.setitem(workloads.ALL, "tiny", workload)
    [result] = models.run(["tiny"], settings, CPU, 1, None)
    return result


def scale_gradient(module, factor):
    """The module's result stays as it is."""
    module.register_forward_hook(lambda _, __, y: y + (y - y.detach()) * (factor() - 1))


class WrongOnceCompiled(hf.AutoModelForMaskedLM):
    @classmethod
    def from_config(cls, config, **options):
        model = hf.AutoModelForMaskedLM.from_config(config, **options)
        scale_gradient(
            model.bert.encoder.layer[0].attention.self.query, lambda: 1.1 if torch.compiler.is_compiling() else 1
        )
        return model


@pytest.mark.parametrize(("factor", "accurate"), [(1.0, True), (1.0001, False), (float("nan"), False)])
def test_a_wrong_kernel_fails_its_case(monkeypatch, factor, accurate):
    rotary = fusedops.rotary
    monkeypatch.setattr(fusedops, "rotary", lambda q, k, *tables: rotary(q, k * factor, *tables))
    [result] = kernels.run("rotary", CPU)
    assert result.accurate == accurate and ("FAILED" not in describe([result])) == accurate


@pytest.mark.parametrize("factor", [1.0, 1.1, 0.0, float("nan")])
@pytest.mark.parametrize(
    ("name", "architecture", "parameter"),
    [
        ("train-bert-32x512-ragged", "bert", "bert.encoder.layer.1.output.dense.bias"),
        ("train-llama1b-4x2048-documents", "llama", "model.layers.1.input_layernorm.weight"),
    ],
)
def test_one_wrong_gradient_is_named(name, architecture, parameter, factor):
    workload = tiny(name, architecture, layers=2)
    model, inputs = workload.model(CPU), workload.inputs(CPU)
    step = contender.make_step(workload, contender.SETTINGS["eager"], model, inputs)
    check = partial(gradients.check, step, model, partial(contender._in_float32, model), inputs)
    eager = check()["gradient_errors"]
    model.get_parameter(parameter).register_hook(lambda gradient: gradient * factor)
    fault = gradients.fault(check()["gradient_errors"], eager)
    assert fault is None if factor == 1 else parameter.replace(".1.", ".*.") in fault
    assert model.training


def test_the_lora_row_trains_packed_and_passes_its_check(reports):
    workload, errors = tiny("train-lora-llama1b-8x1024-ragged-checkpointed", "llama"), {}
    for setting in ("eager", "fusedops-optimize-skip-padding"):
        model, inputs = workload.model(CPU), workload.inputs(CPU)
        with without_inductor():
            step = contender.make_step(workload, contender.SETTINGS[setting], model, inputs)
            errors[setting] = contender.check_training(step, model, inputs)["gradient_errors"]
    assert errors["eager"] and all("lora_" in kind for kind in errors["eager"])
    assert gradients.fault(errors[setting], errors["eager"]) is None
    assert [report.packed for report in reports] == [1]


@pytest.mark.slow
@pytest.mark.parametrize("head", [hf.AutoModelForMaskedLM, WrongOnceCompiled], ids=["right", "wrong"])
def test_a_training_row_with_dropout_fails_on_its_gradients_alone(monkeypatch, head):
    result = run(monkeypatch, tiny("train-bert-32x512-ragged", "bert", head=head), "fusedops")
    assert result.errors["fusedops"] <= result.allowed_error
    assert result.accurate == (head is not WrongOnceCompiled), describe([result])
    assert result.accurate or "the gradient of bert." in result.notes["failed"]["fusedops"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "settings"),
    [
        (tiny("smollm135m-1x512", "llama"), ("flex", "freezing", "fusedops-freezing")),
        (tiny("decode-llama1b-b1", "llama"), ("fusedops-reduce-overhead", "fusedops-optimize")),
    ],
    ids=["prompt", "decoding"],
)
def test_a_decoders_settings_run(monkeypatch, workload, settings):
    result = run(monkeypatch, workload, *settings)
    assert set(result.times) == {"eager", *settings}, describe([result])
    assert max(result.errors.values()) <= result.allowed_error


@pytest.mark.slow
def test_flex_attention_is_tried_for_every_decoder():
    for name, workload in workloads.ALL.items():
        is_decoder = any(getattr(part, "is_causal", False) for part in workload.model(torch.device("meta")).modules())
        assert (
            any(contender.SETTINGS[each].attention == "flex_attention" for each in workload.settings) or not is_decoder
        ), name


def test_both_sides_try_freezing_on_the_cpu():
    for workload in workloads.CPU.values():
        settings = [contender.SETTINGS[name] for name in workload.settings]
        assert {setting.backend for setting in settings if setting.freezing} == {"inductor", "fusedops"}


@pytest.mark.parametrize("ran", [[], ["eager"], ["eager", "fusedops"]])
def test_a_failed_case_has_no_speed_up(ran):
    notes = {"failed": {"fusedops-skip-padding": "not ready after 9 s"}}
    failed = Result("models", "bert", "ms", dict.fromkeys(ran, 1.0), dict.fromkeys(ran, 0.0), 0.1, notes)
    passed = Result("models", "vit", "ms", {"eager": 3.0, "fusedops": 1.0}, {"eager": 0.0, "fusedops": 0.0}, 0.1)
    alone, beside = describe([failed]), describe([failed, passed])
    assert failed.speedup is None and "nan" not in alone + beside
    assert "FAILED" in alone and "not ready after 9 s" in alone and "3.00x, in 1 of 2 cases" in beside


def test_gpu_time_stands_beside_wall_time():
    times, notes = {"eager": 3.0, "fusedops": 2.0}, {"gpu_ms": {"eager": None, "fusedops": 0.5}}
    result = Result("models", "bert", "ms", times, dict.fromkeys(times, 0.0), 0.1, notes)
    assert describe([result]).splitlines()[1].split()[:4] == ["bert", "3.00", "2.00", "(0.50)"]


def test_a_streams_requests_have_many_sizes():
    shapes = [each["input_ids"].shape for each in workloads.ALL["stream-bert"].requests(CPU)]
    assert len(shapes) == 48 and len(set(shapes)) > 40
    assert all(2 <= texts <= 16 and 17 <= length <= 160 for texts, length in shapes)


@pytest.mark.slow
def test_a_stream_runs(monkeypatch):
    result = run(monkeypatch, replace(tiny("stream-bert", "bert"), batch=4, length=24), "fusedops")
    assert result.accurate and set(result.times) == {"eager", "fusedops"}, describe([result])


def test_peers_alone_are_no_failure():
    result = Result("models", "bert", "ms", {"eager": 3.0, "inductor": 2.0}, {"eager": 0.0, "inductor": 0.0}, 0.1)
    assert result.accurate and result.speedup is None
    assert describe([result]).splitlines()[1].split() == ["bert", "3.00", "2.00"]


def test_each_bar_is_over_the_fastest_comparable_setting():
    times = {"eager": 9, "inductor": 6, "reduce-overhead": 3, "fusedops": 4, "fusedops-reduce-overhead": 1}
    bars = list(chart.speedups({"case": "bert", "times": times | {"flex-reduce-overhead": 5}}))
    assert bars == [("bert, no CUDA graphs", 1.5, "inductor"), ("bert, reduce-overhead", 3, "reduce-overhead")]


def test_the_readmes_chart_is_that_of_the_stored_figures():
    root = Path(__file__).parents[1]
    command = [sys.executable, "-m", "benchmarks.chart", "docs/figures.json"]
    assert subprocess.check_output(command, cwd=root, text=True) == (root / "docs/speedups.svg").read_text()

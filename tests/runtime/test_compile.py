"""Every kernel compiles for every target, with no GPU."""

import re

import pytest

from fusedops import _native
from tests.runtime.nvrtc import WHEELS, compiler

CAPABILITIES = [75, 80, 86, 89, 90, 100, 120]
KERNELS = [
    "attention_hopper",
    "attention_ampere",
    "attention_counter",
    "attention_plan",
    "attention_decode",
    "attention_merge",
    "attention_append",
    "experts_sort",
    "experts_hopper",
    "experts_ampere",
    "experts_sum",
    "experts_gate_backward",
    "experts_choose",
    "attention_backward_prepare",
    "attention_backward_hopper",
    "attention_kept_rows",
    "attention_backward_finish",
    "attention_backward_ampere",
    "norm",
    "norm_backward",
    "column_sums",
    "linear_activation_backward",
    "linear_loss",
    "rotary",
    "linear_hopper",
    "linear_float32_hopper",
    "linear_few_rows",
    "linear_low_rank",
    "linear_few_rows_hopper",
    "linear_epilogue",
    "linear_widen",
]


def exists(capability, kernel):
    return capability == 90 or not kernel.endswith(("hopper", "finish", "counter"))


def variants(capability, kernel):
    catalog = _native.catalog(_native.Card.typical(capability))
    return [variant for variant in catalog if variant.name.split()[0] == f"fusedops_{kernel}"]


@pytest.mark.slow_unless(r"(75-\w+|80-attention_ampere|90-(?!\w+_ampere)\w+)-13")
@pytest.mark.parametrize("major", WHEELS)
@pytest.mark.parametrize(
    ("capability", "kernel"),
    [(c, kernel) for c in CAPABILITIES for kernel in KERNELS if exists(c, kernel)],
)
def test_no_error_serialised_wgmma_or_hot_spill(major, capability, kernel):
    card, target = _native.Card.typical(capability), compiler(major).target_for(capability)
    assert target == f"sm_{capability}{'a' * (capability == 90)}"
    assert variants(capability, kernel)
    for variant in variants(capability, kernel):
        log = compiler(major).log(variant.source(card), target)
        assert not re.search(r"warning|C75\d\d", log), f"{variant.name}\n{log}"
        local_bytes = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log).groups()
        assert not variant.hot or local_bytes == ("0", "0"), f"{variant.name}\n{log}"
        assert variant.shared_bytes <= card.shared_bytes, variant.name


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_list_of_kernels_is_complete(capability):
    listed = sum(len(variants(capability, kernel)) for kernel in KERNELS if exists(capability, kernel))
    assert listed == len(_native.catalog(_native.Card.typical(capability)))


@pytest.mark.parametrize("kernel", KERNELS)
def test_no_load_can_move_above_the_wait_for_the_previous_kernel(kernel, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDOPS_CACHE_DIR", str(tmp_path))
    every = variants(90, kernel)
    featured = [max(every, key=lambda variant: f"{name}=1" in variant.name) for name in ("kPlanned", "kDropout")]
    for source in {variant.source(_native.Card.typical(90)) for variant in featured}:
        ptx = compiler(13).cached_image(source, "compute_90a")
        assert b"griddepcontrol.wait" in ptx and b"ld.global.nc" not in ptx


def test_tegra_targets_serve_only_themselves():
    wanted = {87: "sm_87", 88: "compute_86", 101: "sm_101", 103: "sm_100", 110: "compute_100"}
    assert {capability: compiler(12).target_for(capability) for capability in wanted} == wanted
    assert [compiler(13).target_for(capability) for capability in (110, 111)] == ["sm_110", "compute_103"]


def test_a_card_newer_than_the_compiler_gets_the_nearest_target():
    assert [compiler(12).target_for(capability) for capability in (121, 150)] == ["sm_120", "compute_120"]
    [variant, *_] = variants(150, "norm")
    assert "warning" not in compiler(12).log(variant.source(_native.Card.typical(150)), "compute_120")


def test_a_compile_error_shows_the_compilers_words():
    with pytest.raises(RuntimeError, match=r"(?s)failed to compile a kernel for sm_80.*missing.* is undefined"):
        compiler(13).log("__global__ void kernel() { missing(); }", "sm_80")


def test_a_missing_nvrtc_is_named(tmp_path):
    with pytest.raises(RuntimeError, match="cannot open NVRTC"):
        _native.Compiler(str(tmp_path / "libnvrtc.so.13"))

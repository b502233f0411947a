import gc
import re

import pytest
import torch
from hypothesis import HealthCheck, settings

from fusedops import patterns

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def reports(monkeypatch):
    """The report of each graph that is compiled from now on, through any door."""
    seen, rewrite = [], patterns.rewrite
    monkeypatch.setattr(patterns, "rewrite", lambda *args, **kwargs: seen.append(rewrite(*args, **kwargs)) or seen[-1])
    torch.compiler.reset()
    return seen


def pytest_collection_finish():
    """Tracing makes so many objects that the collector would keep walking all that the imports made."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


# `make test` leaves these CPU cases out, to stay short on two slow cores. `-m slow` runs them.
SLOW = (
    r"test_families.py::test_family\[.*-(eager-autocast|eager-fp32-True|sdpa-fp32-False|bf16-True|autocast-True)",
    r"test_skip_padding.py::test_family\[.*-(bf16|autocast)\]",
    r"test_one_compile_serves_every_mask_and_shape\[.*qwen3",
    r"test_a_near_miss_gives_eagers_result\[.*-(1\d|[5-9])\d\]",
    r"test_real_weights\[.*(gpt2|llama)",
    r"test_real_weights_give_eagers_greedy_tokens",
    r"test_a_static_cache_gives_eagers_tokens\[.*(qwen3|gemma2|mistral)-(sampling|beams)",
    r"test_a_model_compiled_in_place_fuses_its_prefill_and_its_steps\[.*mistral",
    r"test_bf16_logits_for_the_same_prefix\[.*(qwen3|mistral|gemma2)",
    r"test_fifty_shapes.*mistral",
    r"test_models.py::test_family\[cpu-(roberta|xlm-roberta|distilbert|mistral|gpt_neox|whisper|gpt2-sdpa-[ab]|qwen3-sdpa-[ab])",
    r"test_(attention_backward|row_backward|dropout|loss).py::.*\[cpu-fp16",
    r"test_attention_backward.py::test_(boolean_masks|more_work|uneven_lengths).*\[cpu-bf16",
    r"hot_spill\[\d+-attention(_backward)?_ampere-12|hot_spill\[90-\w+_hopper-12",
    r"hot_spill\[(86|89|100)-attention_ampere|hot_spill\[(86|89|90|100|120)-attention_backward_ampere",
    r"test_families.py::test_family\[cpu-(roberta|xlm-roberta|distilbert|mistral|gpt_neox|phi3)-.*-(fp32|autocast)",
    r"test_skip_padding.py::test_family\[cpu-(roberta|distilbert|mistral|gpt_neox)",
    r"test_rotary_joins_the_projections\[cpu-(True-(llama|gemma2|phi3)|False-(qwen3|gemma2))",
    r"test_an_exported_model_runs_in_a_new_process|test_cli.py::test_generate|test_one_dynamic_compile_serves",
    r"test_reduce_overhead_is_right_and_the_report|test_pipelines\[(classify|retrieve)",
    r"test_trainer\[cpu-compile|test_fp16_with_a_gradient_scaler|test_finetuning_follows_eager",
    r"hot_spill\[\d+-\w+-12\]|hot_spill\[(86|89|100)-|tests/ops/.*\[cpu-fp16",
    r"test_two_processes_train_as_one_does\[(?!ddp)|test_trainer|test_inductor.py::test_the_one_line\[cpu-bert",
    r"test_families.py::test_family\[cpu-(?!bert|gpt2|llama)\w+-(eager-fp32|sdpa-(fp32|autocast))",
    r"training/test_models.py::test_family\[cpu-(?!bert|llama|t5|modernbert)",
    r"test_dropout_is_fused_and_the_gradient.*(True-(bert-eager|gpt2|t5)|False-bert)",
    r"test_fifty_shapes|test_one_compile_serves_every_mask_and_shape|test_enable_with_sentence_transformers",
    r"test_a_folder_and_a_text_file_as_json|test_enable_fills_in_the_blank|test_explain_says_what_to_change",
    r"test_models.py::test_the_one_line\[cpu-gpt2|test_a_rewritten_program_is_saved_and_loaded\[cpu-(gpt2|gemma2)",
    r"test_a_model_compiled_in_place_fuses_its_prefill.*gpt2|test_bf16_logits_for_the_same_prefix\[cpu-gpt2",
    r"test_a_static_cache_gives_eagers_tokens\[cpu-(?!llama)|test_narrower_instruction_sets\[portable",
    r"test_the_default_model_and_text|test_aot_inductor",
)


def pytest_collection_modifyitems(items):
    for item in items:
        if not item.get_closest_marker("gpu") and any(re.search(pattern, item.nodeid) for pattern in SLOW):
            item.add_marker(pytest.mark.slow)

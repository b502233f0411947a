"""Which CPU cases `make test` runs, so that it stays short on two slow cores. `-m slow` runs the rest.

Each test that is listed keeps only the cases whose id matches its pattern. Any other test keeps them all.
"""

import re

NONE = "(?!)"
KEPT = {
    "ops/test_attention.py::test_boolean_masks": "fp32",
    "ops/test_attention_backward.py::test_boolean_masks": "fp32",
    "ops/test_attention_backward.py::test_more_work_than_processors": "fp32",
    "ops/test_dropout.py::test_compiled_calls_are_not_merged": "^(?!.*inductor-inference)",
    "ops/test_joined.py::test_projections_with_rotary_after": "fp32",
    "ops/test_joined.py::test_siblings": "^(?!.*9000)",
    "ops/test_rotary.py::test_in_place_under_compile": "True",
    "rewrite/test_doors.py::test_compiling_each_layer": "bert",
    "rewrite/test_doors.py::test_fifty_shapes_compile_no_more_than_stock_and_build_no_kernel": NONE,
    "rewrite/test_doors.py::test_freezing": "llama",
    "rewrite/test_export.py::test_a_rewritten_program_is_saved_and_loaded": "bert",
    "rewrite/test_export.py::test_aot_inductor": NONE,
    "rewrite/test_families.py::test_documents_packed_by_position_never_see_each_other": "sdpa",
    "rewrite/test_families.py::test_family": "sdpa-bf16-False|(gpt2|llama|t5|mpnet|gptj)-eager-bf16-False",
    "rewrite/test_families.py::test_the_rest_fuses_around_a_layer_that_we_cannot_see_into": "False",
    "rewrite/test_generate.py::test_a_model_compiled_in_place_fuses_its_prefill_and_its_steps": "llama-dynamic",
    "rewrite/test_generate.py::test_a_static_cache_gives_eagers_tokens": "llama-greedy|mistral-greedy",
    "rewrite/test_generate.py::test_bf16_logits_for_the_same_prefix": NONE,
    "rewrite/test_generate.py::test_real_weights_give_eagers_greedy_tokens": NONE,
    "rewrite/test_generate.py::test_the_compiled_step_never_copies_the_cache": "llama",
    "rewrite/test_hopper_joins.py::test_rotary_joins_the_projections": "True-qwen3|False-(llama|phi3)",
    "rewrite/test_models.py::test_one_dynamic_compile_serves_every_shape": NONE,
    "rewrite/test_models.py::test_real_weights": NONE,
    "rewrite/test_models.py::test_the_counts_hold": "bert.*sdpa|gpt2-no mask|llama-dynamic",
    "rewrite/test_models.py::test_the_one_line": "bert-dtype0|llama-dtype1",
    "rewrite/test_near_misses.py::test_a_near_miss_gives_eagers_result": r"-1?\d$",
    "rewrite/test_skip_padding.py::test_attention_that_is_written_out": "-bert|t5",
    "rewrite/test_skip_padding.py::test_enable_with_sentence_transformers": NONE,
    "rewrite/test_skip_padding.py::test_family": "-(bert|modernbert|gpt2|qwen3|mpnet)-fp32",
    "rewrite/test_skip_padding.py::test_one_compile_serves_every_mask_and_shape": NONE,
    "rewrite/test_skip_padding.py::test_reduce_overhead_is_right_and_the_report_says_what_it_does": NONE,
    "runtime/test_compile.py::test_no_error_serialised_wgmma_or_hot_spill": (
        r"(75-\w+|80-attention_ampere|90-(?!\w+_ampere)\w+)-13"
    ),
    "runtime/test_hardware.py::test_narrower_instruction_sets": "values-avx2",
    "test_cli.py::test_a_folder_and_a_text_file_as_json": NONE,
    "test_cli.py::test_generate": NONE,
    "test_cli.py::test_the_default_model_and_text": NONE,
    "test_examples.py::test_an_exported_model_runs_in_a_new_process": NONE,
    "test_examples.py::test_enable_fills_in_the_blank": NONE,
    "test_examples.py::test_explain_says_what_to_change": NONE,
    "test_examples.py::test_finetuning_follows_eager": NONE,
    "test_examples.py::test_generate_answers": NONE,
    "test_examples.py::test_pipelines": NONE,
    "training/test_distributed.py::test_two_processes_train_as_one_does": "ddp",
    "training/test_inductor.py::test_compiled_dropout_is_fresh_and_its_backward_has_the_forwards_masks": "0.1",
    "training/test_inductor.py::test_fp16_with_a_gradient_scaler": NONE,
    "training/test_inductor.py::test_the_one_line": "llama",
    "training/test_inductor.py::test_trainer": NONE,
    "training/test_models.py::test_a_function_that_returns_only_the_loss_never_makes_the_logits": "bert|gpt2",
    "training/test_models.py::test_dropout_is_fused_and_the_gradient_is_that_of_the_same_masks": (
        "True-bert-sdpa|False-gpt2"
    ),
    "training/test_models.py::test_family": "-(bert-sdpa-autocast|llama-(sdpa-bf16|eager-fp32)|t5-sdpa|modernbert)",
    "training/test_models.py::test_padding_whose_labels_count_is_computed": "llama",
    "training/test_models.py::test_skip_padding": "-bert|llama",
}


def is_quick(node_id):
    test, _, case = node_id.removeprefix("tests/").removesuffix("]").partition("[")
    if test.startswith("ops/") and case.startswith("cpu-fp16"):  # only its conversions differ from bf16's
        return False
    return bool(re.search(KEPT.get(test, ""), case))

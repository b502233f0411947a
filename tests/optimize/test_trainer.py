"""transformers' Trainer on an optimized model: its checkpoints, its evaluation and its compiles."""

import copy
import logging

import peft
import pytest
import torch
import transformers as hf

import fusedops
from tests.tensors import need_attention
from tests.training.harness import labelled
from tests.training.test_packed_checkpoints import checkpointed

STEPS = 4


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def trainer_for(model, device, folder, **settings):
    """No two batches have one length."""
    generator = torch.Generator().manual_seed(0)
    rows = [{"input_ids": torch.randint(1, 100, [length], generator=generator)} for length in range(5, 21)]
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.1}
    settings |= {"max_steps": STEPS, "save_steps": STEPS // 2, "logging_steps": 1, "use_cpu": device == "cpu"}
    arguments = hf.TrainingArguments(folder, optim="sgd", disable_tqdm=True, **settings)
    return hf.Trainer(
        model, arguments, collate, rows, rows[:2], compute_metrics=lambda it: {"sum": it.predictions.sum()}
    )


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.slow_unless("True")
@pytest.mark.parametrize("adapted", [True, False])
def test_a_checkpoint_resumes_with_and_without_optimize(device, tmp_path, reports, adapted):
    need_attention(device, torch.float32)
    start = labelled("llama", device, sizes={"num_hidden_layers": 1, "use_cache": False})[0]
    if adapted:
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        start = peft.get_peft_model(start, config)
    models = {"eager": copy.deepcopy(start), "fused": fusedops.optimize(copy.deepcopy(start), skip_padding=True)}
    whole = {name: trainer_for(model, device, tmp_path / name) for name, model in models.items()}
    for trainer in whole.values():
        trainer.train()
    assert losses(whole["fused"]) == pytest.approx(losses(whole["eager"]), rel=1e-4)
    assert [(report.packed, len(report.deferrals)) for report in reports] == [(1, 1)]

    final = copy.deepcopy(models["eager"].state_dict())
    for saved, resumed in ("eager", "fused"), ("fused", "eager"):
        models[resumed].load_state_dict(start.state_dict())
        trainer = trainer_for(models[resumed], device, tmp_path / "resumed")
        trainer.train(str(tmp_path / saved / f"checkpoint-{STEPS // 2}"))
        assert losses(trainer) == pytest.approx(losses(whole["eager"]), rel=1e-4)
        torch.testing.assert_close(models[resumed].state_dict(), final, atol=1e-5, rtol=1e-4)
    assert len(reports) == 1


@pytest.mark.slow
def test_label_smoothing_and_metrics_are_unchanged(device, tmp_path):
    eager, results = labelled("llama", device, sizes={"num_hidden_layers": 1, "use_cache": False})[0], []
    for model in fusedops.optimize(copy.deepcopy(eager)), eager:
        trainer = trainer_for(model, device, tmp_path, label_smoothing_factor=0.1)
        trainer.train()
        metrics = trainer.evaluate()
        results.append([*losses(trainer), metrics["eval_loss"], metrics["eval_sum"]])
    assert results[0] == pytest.approx(results[1], rel=1e-4)


def test_a_warning_of_transformers_is_given_and_cuts_no_graph(device, reports, monkeypatch):
    """GPT-2 names no type of loss, and checkpointing turns the cache off."""
    model, inputs = checkpointed("gpt2", device, sizes={"num_hidden_layers": 1})
    model.loss_type, said = None, []
    hf.logging.warning_once.cache_clear()
    monkeypatch.setattr(logging.Logger, "warning", lambda _, message: said.append(message))
    fusedops.optimize(model, skip_padding=True)(**inputs | {"use_cache": True})
    assert [(report.packed, len(report.deferrals)) for report in reports] == [(1, 1)]
    assert all(word in " ".join(said) for word in ("loss_type", "use_cache"))

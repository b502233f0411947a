"""Fine-tunes a small language model on Python's reference manual, with LoRA and transformers' Trainer.

python examples/finetune.py [--full] [--trl] [--packed] [--compare] [MODEL]
torchrun --nproc-per-node 2 examples/finetune.py
"""

import argparse
import random
from dataclasses import dataclass
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import peft
import torch
import transformers as hf

import fusedops

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH, ACCUMULATED, LONGEST = 50, 2, 2, 32


@dataclass(frozen=True)
class Recipe:
    name: str = NAME
    full: bool = False  # every weight trains, in place of LoRA
    trl: bool = False  # with TRL's SFTTrainer
    packed: bool = False  # a batch's texts lie end to end in one row, in place of padding


def make_rows(tokenizer: Any) -> list[dict[str, Any]]:
    """The manual comes with every Python."""
    paragraphs = [words for text in topics.values() for part in text.split("\n\n") if len(words := part.split()) > 5]
    chosen = random.Random(0).sample(paragraphs, STEPS * BATCH * ACCUMULATED)
    tokens = tokenizer([" ".join(words) for words in chosen], max_length=LONGEST, truncation=True).input_ids
    return [{"input_ids": ids, "labels": ids} for ids in tokens]


def make_trainer(model: Any, recipe: Recipe, folder: str) -> hf.Trainer:
    tokenizer = hf.AutoTokenizer.from_pretrained(recipe.name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = make_rows(tokenizer)
    settings: dict[str, Any] = {
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": ACCUMULATED,
        "learning_rate": 5e-5 if recipe.full else 1e-3,
        "bf16": torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
    }
    if recipe.trl:
        import datasets
        import trl

        config = trl.SFTConfig(folder, padding_free=recipe.packed, max_length=None, **settings)
        return trl.SFTTrainer(model, config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer)
    collator = hf.DataCollatorWithFlattening() if recipe.packed else hf.DataCollatorForSeq2Seq(tokenizer)
    return hf.Trainer(model, hf.TrainingArguments(folder, **settings), collator, rows)


def train(recipe: Recipe, fused: bool = True) -> list[float]:
    """Returns each step's loss. Dropout is off, so that two runs can be compared."""
    hf.set_seed(0)
    model: Any = hf.AutoModelForCausalLM.from_pretrained(recipe.name, dtype="float32", use_cache=False)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    if not recipe.full:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    if fused:
        fusedops.optimize(model, skip_padding=not recipe.packed)
    with TemporaryDirectory() as folder:
        trainer = make_trainer(model, recipe, folder)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=NAME, help="a causal language model: a hub name or a folder")
    parser.add_argument("--full", action="store_true", help="train every weight, in place of LoRA")
    parser.add_argument("--trl", action="store_true", help="use TRL's SFTTrainer")
    parser.add_argument("--packed", action="store_true", help="lay a batch's texts end to end, in place of padding")
    parser.add_argument("--compare", action="store_true", help="train in eager mode too")
    arguments = parser.parse_args()
    recipe = Recipe(arguments.model, arguments.full, arguments.trl, arguments.packed)
    losses = train(recipe)
    summary = f"loss: {sum(losses[:10]) / 10:.3f} over the first ten steps, {sum(losses[-10:]) / 10:.3f} over the last"
    if arguments.compare:
        differences = (abs(a - b) for a, b in zip(losses, train(recipe, fused=False), strict=True))
        summary += f"\nlargest difference from eager's: {max(differences):.1e}"
    print(summary)


if __name__ == "__main__":
    main()

"""Fine-tunes a small encoder to tell a paragraph from the same words shuffled, with transformers' Trainer.

python examples/finetune.py [--compare] [MODEL]
torchrun --nproc-per-node 2 examples/finetune.py
"""

import argparse
import random
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

import fusedops

NAME = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, BATCH, LENGTH = 50, 16, 32


def make_rows(tokenizer: Any) -> list[dict[str, Any]]:
    """From Python's reference manual, which every Python brings along."""
    paragraphs = [words for text in topics.values() for part in text.split("\n\n") if len(words := part.split()) > 8]
    rows, shuffler = [], random.Random(0)
    for words in shuffler.sample(paragraphs, STEPS * BATCH // 2):
        for label, order in enumerate([words, shuffler.sample(words, len(words))]):
            tokens = tokenizer(" ".join(order), max_length=LENGTH, padding="max_length", truncation=True)
            rows.append({**tokens, "label": label})
    return rows


def train(name: str = NAME, fused: bool = True, dropout: float = 0.1) -> list[float]:
    """Returns each step's loss."""
    set_seed(0)
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    task = "single_label_classification"  # or else the first step sets it, and the second compiles again
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype="float32", problem_type=task, **rates)
    if fused:
        fusedops.optimize(model)
    with TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            learning_rate=1e-4,
            logging_steps=1,
            save_strategy="no",
        )
        trainer = Trainer(model, arguments, train_dataset=make_rows(AutoTokenizer.from_pretrained(name)))
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=NAME, help="a BERT: a hub name or a folder")
    parser.add_argument("--compare", action="store_true", help="turn dropout off, and train in eager mode too")
    arguments = parser.parse_args()
    losses = train(arguments.model, dropout=0.0 if arguments.compare else 0.1)
    summary = f"loss: {sum(losses[:10]) / 10:.3f} over the first ten steps, {sum(losses[-10:]) / 10:.3f} over the last"
    if arguments.compare:
        eager = train(arguments.model, fused=False, dropout=0.0)
        summary += (
            f"\nlargest difference from eager's: {max(abs(a - b) for a, b in zip(losses, eager, strict=True)):.1e}"
        )
    print(summary)


if __name__ == "__main__":
    main()

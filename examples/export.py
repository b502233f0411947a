"""Exports a model with fused ops, and compiles it ahead of time.

python examples/export.py save model.pt2
python examples/export.py run model.pt2
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import fusedops  # the process that loads the package needs this too: it defines the ops

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sits on the mat.", "A kitten rests on a rug.", "Interest rates rose again in March."]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tokenise(texts: list[str]) -> dict[str, torch.Tensor]:
    batch = AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt")
    return {name: batch[name].to(DEVICE) for name in ("input_ids", "attention_mask")}


def save(path: str) -> None:
    model = AutoModel.from_pretrained(NAME, return_dict=False).to(DEVICE)
    example = tokenise(["One text.", "And another, a little longer."])
    sizes = {0: torch.export.Dim("batch", max=4096), 1: torch.export.Dim("length", max=512)}
    program = torch.export.export(model, (), example, dynamic_shapes=dict.fromkeys(example, sizes))
    torch._inductor.aoti_compile_and_package(fusedops.rewrite(program), package_path=path)


def run(path: str) -> None:
    batch = tokenise(TEXTS)
    tokens, _ = torch._inductor.aoti_load_package(path)(**batch)
    embeddings = torch.nn.functional.normalize((tokens * batch["attention_mask"].unsqueeze(-1)).sum(1))
    print("Similarity to the first text:", *(f"{score:.2f}" for score in embeddings @ embeddings[0]))


if __name__ == "__main__":
    {"save": save, "run": run}[sys.argv[1]](sys.argv[2])

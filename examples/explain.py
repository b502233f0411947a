"""Finds out what keeps a model from fusing, without compiling it."""

import torch
from transformers import AutoModel, AutoTokenizer

import fusedops

NAME = "sentence-transformers/all-MiniLM-L6-v2"


@torch.no_grad()
def main() -> None:
    model = AutoModel.from_pretrained(NAME, attn_implementation="eager")
    batch = AutoTokenizer.from_pretrained(NAME)("Why is my attention not fused?", return_tensors="pt")
    print(fusedops.explain(model, **batch, output_attentions=True), end="\n\n")
    print(fusedops.explain(model, **batch))


if __name__ == "__main__":
    main()

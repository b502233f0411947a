"""Sentence embeddings from an unmodified Hugging Face model. Only the `torch.compile` line involves fusedops."""

import torch
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "How can a neural network run faster on a GPU?"
ANSWERS = ["Knead the dough for ten minutes.", "Fused kernels speed up neural networks.", "The train leaves at noon."]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModel.from_pretrained(NAME).to(device)
    compiled = torch.compile(model, backend="fusedops")

    batch = AutoTokenizer.from_pretrained(NAME)([QUESTION, *ANSWERS], padding=True, return_tensors="pt").to(device)
    with torch.no_grad():
        tokens = compiled(**batch).last_hidden_state
    embeddings = torch.nn.functional.normalize((tokens * batch["attention_mask"].unsqueeze(-1)).sum(1))

    print(QUESTION)
    for score, answer in sorted(zip((embeddings[1:] @ embeddings[0]).tolist(), ANSWERS, strict=True), reverse=True):
        print(f"{score:6.2f}  {answer}")


if __name__ == "__main__":
    main()

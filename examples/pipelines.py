"""transformers' pipelines and sentence-transformers."""

from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

import fusedops

QUESTION = "How can a neural network run faster on a GPU?"
ANSWERS = ["Knead the dough for ten minutes.", "Fused kernels speed up neural networks.", "The train leaves at noon."]


def classify() -> list[str]:
    classifier = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    fusedops.optimize(classifier)
    return [result["label"] for result in classifier(["What a fine film.", "A dull, overlong mess."], batch_size=2)]


def retrieve() -> str:
    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    fusedops.optimize(encoder)
    embeddings = encoder.encode([QUESTION, *ANSWERS])
    return ANSWERS[(embeddings[1:] @ embeddings[0]).argmax()]


def rerank() -> str:
    reranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    fusedops.optimize(reranker)
    return ANSWERS[reranker.predict([(QUESTION, answer) for answer in ANSWERS]).argmax()]


if __name__ == "__main__":
    print(classify(), retrieve(), rerank(), sep="\n")

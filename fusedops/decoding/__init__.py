"""The decoding loop, which knows nothing of transformers."""

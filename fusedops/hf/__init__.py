"""All that knows transformers, peft, sentence-transformers or diffusers."""

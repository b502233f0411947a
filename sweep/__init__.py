"""Rewrites a tiny random model of every architecture in transformers, and writes docs/models.md."""

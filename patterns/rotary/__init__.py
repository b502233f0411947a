"""Rotary's matcher, and the joins that make a rotary op."""

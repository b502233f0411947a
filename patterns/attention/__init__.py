"""Attention's matchers: its products, its scores and its masks."""

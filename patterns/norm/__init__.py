"""The norms' matchers and joins."""

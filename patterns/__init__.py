"""The rewrite: retrace to ATen, canonicalise, match by meaning, and put the result back."""

from fusedops.patterns.driver import rewrite

__all__ = ["rewrite"]

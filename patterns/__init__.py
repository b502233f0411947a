"""The rewrite: retrace to ATen, canonicalise, match by meaning, and put the result back."""

from fusedops.patterns import lowering  # noqa: F401  (it registers itself with Inductor)
from fusedops.patterns.driver import rewrite, rewrite_exported

__all__ = ["rewrite", "rewrite_exported"]

"""The rewrite: retrace to ATen, canonicalise, match by meaning, and put the result back."""

from fusedops.patterns.driver import rewrite, rewrite_exported
from fusedops.patterns.inductor import lowering  # noqa: F401  (it registers itself with Inductor)

__all__ = ["rewrite", "rewrite_exported"]

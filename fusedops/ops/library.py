"""Loads the compiled library, which defines the ops."""

import importlib.util
from pathlib import Path

import torch

if importlib.util.find_spec("fusedops._native") is None:
    raise ImportError(
        f"fusedops was imported from its sources in {Path(__file__).parents[2]}, which are not built. To use the "
        "installed package, run from another folder. To use these sources, run `pip install --editable .` there."
    )
from fusedops import _native as native  # its library links to torch's, so torch has to come first

__all__ = ["native"]

ops = torch.ops.fusedops
library = torch.library.Library("fusedops", "FRAGMENT")

# The private ops take a result's type as its index here. Exported programs store it, so the order is fixed.
TYPE_NUMBERS = (torch.float32, torch.float16, torch.bfloat16)


def type_number(dtype: torch.dtype) -> int:
    """Any other type is left for the op to refuse, by the name of the tensor that has it."""
    return TYPE_NUMBERS.index(dtype) if dtype in TYPE_NUMBERS else 0

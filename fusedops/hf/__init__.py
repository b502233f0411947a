"""All that uses transformers. Importing it registers our kernels there, as `attn_implementation="fusedops"`."""

import transformers

from fusedops.hf.attention import attend
from fusedops.hf.masks import make_mask

NAME = "fusedops"

transformers.AttentionInterface.register(NAME, attend)
transformers.AttentionMaskInterface.register(NAME, make_mask)

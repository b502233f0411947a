"""All that uses transformers. Importing it registers our kernels there, as implementations named "fusedops"."""

import transformers
from transformers.integrations.moe import ExpertsInterface

from fusedops.hf.attention import attend
from fusedops.hf.experts import run_experts
from fusedops.hf.masks import make_mask

NAME = "fusedops"

transformers.AttentionInterface.register(NAME, attend)
transformers.AttentionMaskInterface.register(NAME, make_mask)
ExpertsInterface.register(NAME, run_experts)

"""The smallest batch that gains by packing.

Packing makes the host wait for the count of rows, which leaves the GPU idle for a moment, and rules out a CUDA graph.
"""

import torch
from torch.fx import Node

from fusedops.ops.experts.calls import ExpertsCall
from fusedops.patterns.graph.edit import card_of
from fusedops.patterns.graph.nodes import calls, is_tensor, value
from fusedops.patterns.padding.mask import attention_at
from fusedops.patterns.padding.reach import Reach

LEAST_MILLISECONDS = 1.5  # of the GPU's for the padded batch: ten times the idle moment
TRAINING_HOST_MILLISECONDS = 1.6  # for a layer's forward and backward, which a CUDA graph would save

# What one SM does in a whole model, by compute capability, and in fp32.
TERAFLOPS, OTHER_TERAFLOPS = {80: 2.0, 90: 3.5, 100: 7.0, 103: 7.0}, 0.8
FLOAT32_TERAFLOPS, OTHER_FLOAT32_TERAFLOPS = {90: 0.55}, 0.3


def least_tokens(reach: Reach, has_cuda_graphs: bool) -> int:
    """With its padding. It is 0 on the CPU, and where there are no weights to tell the time from."""
    q = attention_at(next(iter(reach.attentions))).q
    card = card_of(q)
    weights = sum(_weights_in(x) for node in reach.packed for x in node.all_input_nodes if x not in reach.packed)
    weights += sum(_weights_chosen(ExpertsCall.of(node)) for node in reach.packed if calls(node, ExpertsCall.op))
    if card is None or not weights:
        return 0
    milliseconds = LEAST_MILLISECONDS
    if has_cuda_graphs and reach.edit.trains:
        milliseconds = max(milliseconds, TRAINING_HOST_MILLISECONDS * len(reach.attentions))
    teraflops = TERAFLOPS.get(card.arch, OTHER_TERAFLOPS)
    if value(q).dtype == torch.float32:
        teraflops = FLOAT32_TERAFLOPS.get(card.arch, OTHER_FLOAT32_TERAFLOPS)
    operations_a_token = weights * (6 if reach.edit.trains else 2)
    return int(milliseconds * 1e9 * teraflops * card.sms / operations_a_token)


def _weights_in(node: Node) -> int:
    is_matrix = is_tensor(node) and value(node).dim() == 2 and value(node).is_floating_point()
    return count if is_matrix and isinstance(count := value(node).numel(), int) else 0


def _weights_chosen(call: ExpertsCall) -> int:
    count = value(call.indices).shape[1] * sum(
        value(x).shape[1:].numel() for x in (call.gate_up_weight, call.down_weight)
    )
    return count if isinstance(count, int) else 0

"""Ops that only stored programs call. They gain no arguments. Most are adapters, in csrc/ops/attention_adapters.cpp."""

from torch import Tensor

from fusedops.internals.dispatch import new_dynamic_size
from fusedops.ops.attention.calls import AttentionBackwardCall, AttentionCall
from fusedops.ops.call import Call, Operand
from fusedops.ops.traits import Lowering


class Planned(Call):
    q: Operand
    k: Operand
    v: Operand
    scale: float | None = None
    softcap: float = 0.0
    lowest_offset: int | None = None
    highest_offset: int | None = None
    plan_bits: Operand | None = None
    plan_blocks: Operand | None = None
    bias: Operand | None = None
    empty_rows: Operand | None = None
    dropout_p: float = 0.0
    seed: Operand | None = None

    lowering = Lowering.ANY_STRIDES


class PlannedCall(Planned, op="_attention"):
    second_bias: Operand | None = None

    def fake(self) -> Tensor:
        return self.to(AttentionCall).fake()[0]


class PackedCall(PlannedCall, op="_packed_attention"):
    offsets: Operand
    positions: Operand
    padded_length: int


class Training(Planned):
    mask: Operand | None = None
    query_offsets: Operand | None = None
    key_offsets: Operand | None = None
    positions: Operand | None = None
    max_queries: int = 0
    max_keys: int = 0
    causal: bool = False
    window_left: int = -1
    window_right: int = -1


# The fakes need only the results' shapes, which are the same for both kinds of packing.
RENAMED = {
    "query_offsets": "offsets",
    "max_queries": "padded_length",
    "key_offsets": "cu_seqlens_k",
    "max_keys": "max_seqlen_k",
    "reproducible": "deterministic",
}


class ForwardCall(Training, op="_attention_forward"):
    def fake(self) -> tuple[Tensor, Tensor | None]:
        return self.to(AttentionCall, RENAMED, with_log_sums=True).fake()[::2]


class BackwardCall(Training, op="_attention_backward"):
    d_out: Operand
    out: Operand
    log_sums: Operand
    for_biases: bool
    reproducible: bool

    def fake(self) -> tuple[Tensor, ...]:
        return self.to(AttentionBackwardCall, RENAMED).fake()[:4]


class CutRowsCall(Call, op="_attention_rows"):
    """Cuts two tables to their first `count` entries. On a GPU this waits for the stream."""

    rows: Operand
    positions: Operand
    count: Operand

    lowering = Lowering.NO_CUDA_GRAPH

    def fake(self) -> tuple[Tensor, Tensor]:
        count = new_dynamic_size()
        return self.rows.new_empty(count), self.rows.new_empty(count)

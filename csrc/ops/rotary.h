// The operands of a rotary embedding, and how it is checked and run.
#pragma once

#include "ops/call.h"

namespace fusedops::ops {

// An RMSNorm over each row of q and of k, before the rotation. Without gains there is none.
struct HeadNorm {
  Operand q_gain, k_gain;
  double eps = 0.0, gain_offset = 0.0;
};

// Where k and v go instead of new tensors: token i to row slots[i] of [batch, heads, capacity, dim].
struct Caches {
  Operand v, keys, values, slots;
};

struct Rotation {
  Operand q, k, cos, sin;
  bool interleaved, per_channel;
  HeadNorm norm;
  Caches caches;

  Rotation(const Tensor& q, const OptionalTensor& k, const Tensor& cos, const Tensor& sin, bool interleaved,
           bool per_channel = false, const HeadNorm& norm = {})
      : q("q", q),
        k("k", k),
        cos("cos", cos),
        sin("sin", sin),
        interleaved(interleaved),
        per_channel(per_channel),
        norm(norm) {}

  Index pairs() const { return per_channel ? cos.size(-1) / 2 : cos.size(-1); }
};

void check_rotation(const Call& call, const Rotation& r);
void check_caches(const Call& call, const Rotation& r);

// For a checked rotation. The results may be q and k themselves.
void run_rotation(const Call& call, const Rotation& r, const Operand& q_out, const Operand& k_out);

}  // namespace fusedops::ops

// What the experts' ops share: their checks, and the grouped products on either device.
#pragma once

#include "common/experts.h"
#include "ops/call.h"

namespace fusedops::ops {

// The arguments that describe a gate, in their schemas' order.
struct GateArguments {
  std::string activation = "none";
  bool interleaved = false;
  double limit = 0, up_offset = 0;

  void take_from(Arguments& arguments) {
    arguments.take(activation);
    arguments.take(interleaved);
    arguments.take(limit);
    arguments.take(up_offset);
  }

  Gate checked(const Call& call, bool has_up) const;
};

// Each of these replaces its operand by a copy if the kernels could not read it.
Routing checked_routing(const Call& call, Operand& indices, Index experts);
Rows checked_weights(const Call& call, Operand& weights, const Routing& routing);
PairRows checked_rows(const Call& call, Operand& rows, const Routing& routing, bool by_token);

// A product with the tensors that it points into.
class Grouped {
 public:
  // gate(x . weight^T + bias), for a weight of [experts, columns, depth].
  Grouped(const Call& call, const Routing& routing, Operand x, bool by_token, Operand weight, Operand bias,
          const Gate& gate, bool keeps);

  // A weight's gradient.
  Grouped(const Call& call, const Routing& routing, Operand left, bool left_by_token, Operand right,
          bool right_by_token);

  // On a GPU two products of one routing share their sort.
  void run(const Grouped* following = nullptr) const;

  Operand y, before;

 private:
  bool is_empty() const { return y.sizes.elements() == 0; }
  void run_on_cpu() const;

  const Call& call_;
  Operand left_, right_, bias_;
  GroupedProduct problem_ = {};
};

}  // namespace fusedops::ops

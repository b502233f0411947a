#include "ops/grouped.h"

#include <cmath>
#include <cstring>

#include "cpu/kernels.h"
#include "cuda/launch/experts.h"
#include "ops/blas.h"
#include "ops/layer.h"

namespace fusedops::ops {
namespace {

Operand first_rows(const Operand& matrix, Index count) { return matrix.view({count, matrix.size(1)}, matrix.strides); }

Operand of_expert(const Operand& stack, Index expert) {
  if (!stack) return {};
  const Shape sizes(stack.sizes.begin() + 1, stack.sizes.end()),
      strides(stack.strides.begin() + 1, stack.strides.end());
  return stack.view(sizes, strides, expert * stack.stride(0));
}

// On the CPU, into the first rows of `buffer`.
Operand gathered(const Operand& buffer, const PairRows& source, const std::vector<int>& pairs, int chosen) {
  const Index size = size_of(buffer.dtype);
  Call::in_parallel(pairs.size(), source.width / 4, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      const Index row = source.by_token ? pairs[i] / chosen : pairs[i];
      std::memcpy(static_cast<char*>(buffer.data) + i * source.width * size,
                  static_cast<const char*>(source.rows.data) + row * source.rows.stride * size, source.width * size);
    }
  });
  return first_rows(buffer, pairs.size());
}

}  // namespace

Gate GateArguments::checked(const Call& call, bool has_up) const {
  call.require(limit >= 0, "limit is ", limit, ", but must be positive, or 0 for none");
  call.require(std::isfinite(up_offset), "up_offset is ", up_offset, ", but must be finite");
  call.require(has_up || (!interleaved && up_offset == 0),
               "interleaved and up_offset need a gate, and so a gate_up_weight with twice the inner size");
  return {activation_named(call, activation), has_up, interleaved, limit > 0 ? float(limit) : INFINITY,
          float(up_offset)};
}

Routing checked_routing(const Call& call, Operand& indices, Index experts) {
  call.require_on_device(indices);
  call.require(indices.type == ScalarType::Long || indices.type == ScalarType::Int, indices.name, " is ",
               type_name(indices.type), ", but must be int64 or int32");
  call.require(indices.rank() == 2, indices.name, " has shape ", indices.sizes, ", but must be [tokens, chosen]");
  call.bounded(indices.sizes.elements(), "tokens x chosen", kMaxPairs);
  call.require(experts >= 1 && experts <= kMaxExperts, "there are ", experts, " experts, but must be from 1 to ",
               kMaxExperts);
  if (!indices.is_contiguous()) indices = call.dense_copy(indices);
  return {indices.data, indices.type == ScalarType::Long, call.bounded(indices.size(0), "the number of tokens"),
          call.bounded(indices.size(1), "the number of choices"), int(experts)};
}

Rows checked_weights(const Call& call, Operand& weights, const Routing& routing) {
  if (!weights) return {};
  call.require_floating(weights);
  call.require_shape(weights, {routing.tokens, routing.chosen});
  if (!weights.is_contiguous()) weights = call.dense_copy(weights);
  return {weights.data, 0, weights.dtype};
}

PairRows checked_rows(const Call& call, Operand& rows, const Routing& routing, bool by_token) {
  const int count = by_token ? routing.tokens : routing.pairs();
  call.require_like_first(rows);
  call.require(rows.rank() == 2 && rows.size(0) == count, rows.name, " has shape ", rows.sizes, ", but must be [",
               count, ", width] to match indices");
  return {call.rows(rows), call.bounded(rows.size(1), "the width"), by_token};
}

Grouped::Grouped(const Call& call, const Routing& routing, Operand x, bool by_token, Operand weight, Operand bias,
                 const Gate& gate, bool keeps)
    : call_(call), left_(x), right_(weight), bias_(bias) {
  problem_ = {routing, checked_rows(call, left_, routing, by_token)};
  call.require_like_first(weight);
  call.require_like_first(bias);
  call.require_shape(weight, {routing.experts, weight.size(1), x.size(1)});
  call.require_shape(bias, {routing.experts, weight.size(1)});
  call.require(!gate.has_up || weight.size(1) % 2 == 0, weight.name, " has ", weight.size(1),
               " outputs, which a gate cannot halve");
  if (weight.stride(2) != 1 && weight.stride(1) != 1) right_ = call.dense_copy(weight);

  problem_.weight = {right_.data, {0, right_.stride(0), right_.stride(1), right_.stride(2)}, right_.dtype};
  problem_.bias = call.rows(bias_);
  problem_.columns = call.bounded(weight.size(1), "the number of outputs");
  problem_.gate = gate;
  problem_.y = call.rows(y = call.empty({routing.pairs(), gate.inner(problem_.columns)}, x.type));
  if (keeps) problem_.before = call.rows(before = call.empty({routing.pairs(), problem_.columns}, x.type));
}

Grouped::Grouped(const Call& call, const Routing& routing, Operand left, bool left_by_token, Operand right,
                 bool right_by_token)
    : call_(call), left_(left), right_(right) {
  problem_ = {routing, checked_rows(call, left_, routing, left_by_token),
              checked_rows(call, right_, routing, right_by_token)};
  call.bounded(routing.experts * left.size(1), "experts x the width");
  problem_.columns = problem_.right.width;
  problem_.gate.limit = INFINITY;
  problem_.y = call.rows(y = call.empty({routing.experts, left.size(1), right.size(1)}, left.type));
}

void Grouped::run(const Grouped* following) const {
  if (call_.on_gpu()) {
    const char* obstacle = cuda::experts_obstacle(y.dtype, call_.card());
    call_.require(obstacle == nullptr, obstacle);
    if (!is_empty() && following != nullptr && !following->is_empty())
      return cuda::grouped_products({problem_, following->problem_}, call_.stream(), call_.workspace());
    if (!is_empty()) cuda::grouped_products({problem_}, call_.stream(), call_.workspace());
  } else if (!is_empty()) {
    run_on_cpu();
  }
  if (following != nullptr) following->run();
}

// One expert at a time, so that its rows stay in cache from the gather to the gate.
void Grouped::run_on_cpu() const {
  const Routing& routing = problem_.routing;
  std::vector<std::vector<int>> lists(routing.experts);
  Index most = 0;
  for (int pair = 0; pair < routing.pairs(); ++pair) {
    const int expert = routing.expert_of(pair);
    if (expert < 0) continue;
    lists[expert].push_back(pair);
    most = greater<Index>(most, lists[expert].size());
  }

  const Operand lefts = call_.empty({most, problem_.left.width}, y.type),
                rights = call_.empty({most, problem_.columns}, y.type);
  for (int expert = 0; expert < routing.experts; ++expert) {
    const std::vector<int>& pairs = lists[expert];
    if (pairs.empty()) {
      if (problem_.is_gradient()) call_.clear(of_expert(y, expert));
      continue;
    }
    const Operand left = gathered(lefts, problem_.left, pairs, routing.chosen);
    if (problem_.is_gradient()) {
      library_product(call_, of_expert(y, expert), transposed(left),
                      gathered(rights, problem_.right, pairs, routing.chosen));
      continue;
    }
    Operand product = first_rows(rights, pairs.size());
    std::vector<Layer> layers = {{of_expert(right_, expert), of_expert(bias_, expert)}};
    fill_results(call_, left, layers, {product});
    const cpu::GatedRows rows = {call_.rows(product), problem_.y,     problem_.before,
                                 pairs.data(),        int(y.size(1)), problem_.gate};
    call_.in_parallel(cpu::kernels().scatter_gated, rows, pairs.size(), problem_.columns);
  }
}

}  // namespace fusedops::ops

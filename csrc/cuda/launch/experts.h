// The host side of the experts' kernels. Results are not empty, and nothing here reads from the card.
#pragma once

#include "common/experts.h"
#include "cuda/launch/launch.h"

namespace fusedops::cuda {

// Null if the card runs experts in this type, else what it lacks.
const char* experts_obstacle(Dtype dtype, const Card& card);

// Adds the settings that experts/gate.cuh reads.
void describe_gate(Variant& variant, const Gate& gate);

// The problems have one routing, and run in order.
Variant sort_variant();
Variant grouped_variant(const GroupedProduct& problem, const Card& card);
void grouped_products(std::initializer_list<GroupedProduct> problems, const Stream& stream, const Workspace& workspace);

Variant expert_sum_variant(const ExpertSum& problem);
void expert_sum(const ExpertSum& problem, const Stream& stream);

Variant gate_backward_variant(const GateGradients& problem);
void gate_backward(const GateGradients& problem, const Stream& stream);

Variant choice_variant(const Choice& problem);
void choose(const Choice& problem, const Stream& stream);

}  // namespace fusedops::cuda

// The products for a few rows, whose time is that of reading the weights.
#pragma once

#include "cuda/runtime/stream.h"

namespace fusedops::cuda {

// For a group whose x and weights are aligned to 16 bytes.
bool suits_few_rows(const LinearGroup& group, const Card& card);
Variant few_rows_variant(const LinearGroup& group, const Card& card);
void launch_few_rows(const LinearGroup& group, const Stream& stream, const Stream::Relatives& relatives);

}  // namespace fusedops::cuda

// fp32 products on Hopper's tensor cores.
#pragma once

#include "cuda/runtime/stream.h"

namespace fusedops::cuda {

// Whether the kernel can take the group, and is faster than the library.
bool suits_float32(const LinearGroup& group, const Card& card);
Variant float32_variant(const LinearGroup& group, const Card& card);
void launch_float32(const LinearGroup& group, const Stream& stream, const Stream::Relatives& relatives);

}  // namespace fusedops::cuda

// The device code, as text. The build generates the definitions from csrc/common and csrc/cuda/kernels.
#pragma once

namespace fusedops::cuda {

extern const int kSourceCount;
extern const char* const kSourceNames[];
extern const char* const kSourceTexts[];

// A hash of everything under csrc.
extern const char kSourceDigest[];

}  // namespace fusedops::cuda

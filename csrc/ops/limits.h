// Limits of the ops that Python needs too. It reads them from fusedops._native, as it does the kernels'.
#pragma once

#include "common/types.h"

namespace fusedops::ops {

constexpr Index kSeeds = Index(1) << 62;  // dropout's seed is drawn below this

// cuBLAS serves dense matrices of any size, but some of its kernels overflow 32 bits on rows that lie far apart.
constexpr Index kLibraryReachBytes = Index(1) << 31;

}  // namespace fusedops::ops

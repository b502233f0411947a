// The steps of a run that are not our ops: what Inductor's code does between those.
#pragma once

#include "ops/entry.h"

namespace fusedops::ops {

// Null if there is none of this name. A profiler shows those that have ATen's names.
Entry step_named(const std::string& name);

}  // namespace fusedops::ops

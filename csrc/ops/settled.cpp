#include "ops/settled.h"

#include <algorithm>

#include "ops/run_state.h"

namespace fusedops::ops {

void note_write(const Tensor& written) {
  RunState* run = RunState::current();
  if (run != nullptr && written && !written.is_made_by_a_run()) run->writes.push_back(written.bytes());
}

bool is_settled(const Tensor& x) {
  if (!x) return true;
  const RunState* run = RunState::current();
  if (run == nullptr || run->launches.count == 0 || x.is_made_by_a_run()) return false;
  const auto own = x.bytes();
  return std::none_of(run->writes.begin(), run->writes.end(),
                      [&](const auto& written) { return written.first < own.second && own.first < written.second; });
}

}  // namespace fusedops::ops

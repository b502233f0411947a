#include "ops/settled.h"

#include <algorithm>

#include "cuda/runtime/stream.h"

namespace fusedops::ops {
namespace {

thread_local RunWrites* current = nullptr;

}  // namespace

RunWrites::RunWrites(bool is_run)
    : outer_(std::exchange(current, is_run ? this : nullptr)), launches_before_(cuda::Stream::launches()) {}

RunWrites::~RunWrites() { current = outer_; }

void RunWrites::note(const Tensor& written) {
  if (current != nullptr && written && !written.is_made_by_a_run()) current->written_.push_back(written.bytes());
}

bool RunWrites::is_settled(const Tensor& x) {
  if (!x) return true;
  if (current == nullptr || cuda::Stream::launches() == current->launches_before_ || x.is_made_by_a_run()) return false;
  const auto own = x.bytes();
  return std::none_of(current->written_.begin(), current->written_.end(),
                      [&](const auto& written) { return written.first < own.second && own.first < written.second; });
}

}  // namespace fusedops::ops

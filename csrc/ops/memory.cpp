#include "ops/memory.h"

namespace fusedops::ops {

Handle Handle::share() const {
  AtenTensorHandle other = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(*this, &other));
  return Handle(other);
}

void SharedMemory::release() {
  if (memory_->pool != nullptr) return memory_->pool->keep(memory_);
  delete memory_;
}

// The last one freed is the likeliest to be in a cache.
Memory* Pool::take(Index bytes, ScalarType type, int device) {
  for (size_t i = idle_.size(); i-- > 0;) {
    if (idle_[i]->bytes != bytes || idle_[i]->type != type || idle_[i]->device != device) continue;
    Memory* found = idle_[i].release();
    idle_.erase(idle_.begin() + i);
    idle_bytes_ -= bytes;
    return found;
  }
  while (idle_bytes_ > kMaxIdleBytes) {
    idle_bytes_ -= idle_.front()->bytes;
    idle_.erase(idle_.begin());
  }
  return nullptr;
}

void Pool::keep(Memory* memory) {
  idle_.emplace_back(memory);
  idle_bytes_ += memory->bytes;
}

}  // namespace fusedops::ops

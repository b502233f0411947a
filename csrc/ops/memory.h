// The memory under a tensor, and its reuse within a run.
#pragma once

#include <torch/csrc/stable/stableivalue_conversions.h>

#include <memory>
#include <utility>
#include <vector>

#include "common/types.h"

namespace fusedops::ops {

using torch::headeronly::ScalarType;

// Where a tensor lies: a GPU's index, or one of these.
constexpr int kCpu = -1, kOtherDevice = -2;

// One reference to a tensor of torch's.
class Handle {
 public:
  explicit Handle(AtenTensorHandle owned = nullptr) : handle_(owned) {}

  operator AtenTensorHandle() const { return handle_.get(); }
  AtenTensorHandle release() { return handle_.release(); }

  // Another reference to the same tensor.
  Handle share() const;

 private:
  struct Drop {
    void operator()(AtenTensorHandle handle) const { aoti_torch_delete_tensor_object(handle); }
  };
  std::unique_ptr<AtenTensorOpaque, Drop> handle_;
};

class Pool;

struct Memory {
  Handle tensor;
  char* data;            // of its first element, or null if it has none
  Index skipped, bytes;  // of its storage: those before that element, and all
  int element_bytes;
  ScalarType type;
  int device;
  Pool* pool = nullptr;  // where it goes when its last user is done
  int users = 0;
};

// A shared pointer that one thread uses, and so counts without atomics. An op copies dozens.
class SharedMemory {
 public:
  explicit SharedMemory(Memory* memory = nullptr) : memory_(memory) {
    if (memory_ != nullptr) ++memory_->users;
  }
  SharedMemory(const SharedMemory& other) : SharedMemory(other.memory_) {}
  SharedMemory(SharedMemory&& other) noexcept : memory_(std::exchange(other.memory_, nullptr)) {}
  SharedMemory& operator=(SharedMemory other) noexcept {
    std::swap(memory_, other.memory_);
    return *this;
  }
  ~SharedMemory() {
    if (memory_ != nullptr && --memory_->users == 0) release();
  }

  explicit operator bool() const { return memory_ != nullptr; }
  const Memory& operator*() const { return *memory_; }
  const Memory* operator->() const { return memory_; }

 private:
  void release();

  Memory* memory_;
};

// A run's freed results, which serve later ones of the same size. Layers repeat their sizes, so only the first asks
// torch. A run keeps to one stream, which orders the uses. The pool must outlive every tensor that it serves.
class Pool {
 public:
  // Null if there is none. The caller will then allocate, so too much that lies idle is freed first.
  Memory* take(Index bytes, ScalarType type, int device);
  void keep(Memory* memory);

 private:
  static constexpr Index kMaxIdleBytes = 16 << 20;  // the most that a run adds to the peak
  std::vector<std::unique_ptr<Memory>> idle_;
  Index idle_bytes_ = 0;
};

}  // namespace fusedops::ops

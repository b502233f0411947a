#include "cuda/runtime/card.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>

#include "cuda/runtime/compiler.h"
#include "cuda/runtime/driver.h"

namespace fusedops::cuda {
namespace {

constexpr int kTuring = 75;

// FUSEDOPS_ARCH holds a newer card to an older one's instructions and shared memory.
Card restricted(Card card) {
  const char* setting = std::getenv("FUSEDOPS_ARCH");
  const std::string name = setting ? setting : "";
  if (name.empty()) return card;
  if (name != "sm75" && name != "sm80" && name != "sm86") {
    throw std::runtime_error("fusedops: FUSEDOPS_ARCH is '" + name + "', but must be sm75, sm80, sm86 or unset");
  }
  const Card older = Card::typical(std::stoi(name.substr(2)));
  card.arch = std::min(card.arch, older.arch);
  card.shared_bytes = std::min(card.shared_bytes, older.shared_bytes);
  return card;
}

Card query(int index) {
  const Driver& driver = Driver::get();
  int device = 0;
  driver.check(driver.get_device(&device, index), "finding the device");
  const auto attribute = [&](int which) {
    int value = 0;
    driver.check(driver.get_attribute(&value, which, device), "reading the device's properties");
    return value;
  };
  Card card = Card::typical(10 * attribute(kAttributeMajor) + attribute(kAttributeMinor));
  card.sms = attribute(kAttributeSms);
  card.shared_bytes = attribute(kAttributeSharedOptIn);
  Compiler::of_torch().target_for(card.capability);  // so that a missing compiler shows before any work starts
  card = restricted(card);
  constexpr int kCapturesEarlyLaunches = 12030;  // older drivers cannot record one in a CUDA graph
  int version = 0;
  driver.check(driver.get_version(&version), "reading the driver's version");
  card.launches_early = card.arch >= 90 && version >= kCapturesEarlyLaunches;
  return card;
}

}  // namespace

Card Card::typical(int capability) {
  if (capability < kTuring) {
    throw std::runtime_error(
        "fusedops: the GPU kernels need compute capability 7.5 (Turing) or later, and this card has " +
        std::to_string(capability / 10) + "." + std::to_string(capability % 10));
  }
  const bool data_centre = capability / 10 == 9 || capability / 10 == 10;
  const int shared_kib = capability == kTuring ? 64 : capability == 80 ? 163 : data_centre ? 227 : 99;
  return {capability, capability, 132, shared_kib * 1024};
}

const Card& Card::of_device(int index) {
  thread_local std::pair<int, const Card*> last = {-1, nullptr};  // each op asks several times, and a lock is slow
  if (last.second != nullptr && last.first == index) return *last.second;
  static std::mutex mutex;
  static std::map<int, Card> cards;
  const std::lock_guard lock(mutex);
  const auto found = cards.find(index);
  last = {index, found != cards.end() ? &found->second : &cards.emplace(index, query(index)).first->second};
  return *last.second;
}

}  // namespace fusedops::cuda

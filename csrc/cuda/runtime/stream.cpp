#include "cuda/runtime/stream.h"

#include <limits>
#include <map>
#include <mutex>

#include "cuda/runtime/compiler.h"
#include "cuda/runtime/disk_cache.h"
#include "cuda/runtime/driver.h"

namespace fusedops::cuda {

// A device's context and the kernels loaded into it. Both last as long as the process.
struct Device {
  using Key = std::pair<const Kernel*, std::array<int, Variant::kMaxSettings + 1>>;

  Context context = nullptr;
  std::mutex mutex;
  std::map<Key, Function> functions;

  static Device& at(int index) {
    static std::mutex mutex;
    static auto& devices = *new std::map<int, Device>;
    const std::lock_guard lock(mutex);
    Device& device = devices[index];
    if (device.context == nullptr) {
      const Driver& driver = Driver::get();
      int handle = 0;
      driver.check(driver.get_device(&handle, index), "finding the device");
      driver.check(driver.retain_primary_context(&device.context, handle), "opening the device");
    }
    return device;
  }

  Function function(const Variant& variant, const Card& card) {
    std::array<int, Variant::kMaxSettings + 1> values = {variant.threads};
    for (int i = 0; i < variant.count; ++i) values[i + 1] = variant.settings[i].value;
    const Key key = {variant.kernel, values};
    std::unique_lock lock(mutex);
    if (const auto found = functions.find(key); found != functions.end()) return found->second;
    lock.unlock();  // other threads keep launching while this one compiles
    const Function loaded = load(variant, card);
    lock.lock();
    return functions.emplace(key, loaded).first->second;
  }

  static Function load(const Variant& variant, const Card& card) {
    const Driver& driver = Driver::get();
    const Compiler& compiler = Compiler::of_torch();
    const std::string image = cached_image(compiler, variant.source(card.arch), compiler.target_for(card.capability));
    const char* entry = variant.kernel->entry;
    Module module = nullptr;
    Function function = nullptr;
    driver.check(driver.load_module(&module, image.c_str()), entry);
    driver.check(driver.get_function(&function, module, entry), entry);
    driver.check(driver.set_attribute(function, kFunctionMaxDynamicShared, variant.shared_bytes), entry);
    return function;
  }
};

Stream::Stream(int device, void* handle)
    : card_(Card::of_device(device)), device_(Device::at(device)), handle_(handle) {
  Driver::get().check(Driver::get().push_context(device_.context), "selecting the device");
}

Stream::~Stream() {
  Context ours = nullptr;
  Driver::get().pop_context(&ours);
}

void Stream::launch(const Variant& variant, Index blocks, const void* params) const {
  const char* entry = variant.kernel->entry;
  if (blocks > std::numeric_limits<int>::max() || variant.shared_bytes > card_.shared_bytes) {
    throw std::invalid_argument(std::string(entry) + ": the problem is too large for one launch on this card");
  }
  const Driver& driver = Driver::get();
  void* arguments[] = {const_cast<void*>(params)};
  driver.check(driver.launch(device_.function(variant, card_), blocks, 1, 1, variant.threads, 1, 1,
                             variant.shared_bytes, handle_, arguments, nullptr),
               entry);
}

void Stream::set_to_zero(int* word) const {
  Driver::get().check(Driver::get().set_words(word, 0, 1, handle_), "clearing a counter");
}

TensorMap Stream::tensor_map(void* data, Index columns, std::initializer_list<MapAxis> axes, int box_rows) const {
  constexpr int kMaxRank = 4, kElementBytes = 2, kAnyLegalStride = 16;
  uint64_t sizes[kMaxRank] = {uint64_t(columns)}, strides[kMaxRank - 1] = {};
  const uint32_t box[kMaxRank] = {kBoxColumns, uint32_t(box_rows), 1, 1}, steps[kMaxRank] = {1, 1, 1, 1};
  uint32_t rank = 1;
  for (const MapAxis& axis : axes) {
    strides[rank - 1] = axis.size == 1 ? kAnyLegalStride : axis.stride * kElementBytes;
    sizes[rank++] = axis.size;
  }
  TensorMap map;
  const Driver& driver = Driver::get();
  driver.check(driver.encode_tensor_map(&map, kMapUint16, rank, data, sizes, strides, box, steps, kMapNoInterleave,
                                        kMapSwizzle128, kMapPromote128, kMapFillZero),
               "describing a tensor");
  return map;
}

}  // namespace fusedops::cuda

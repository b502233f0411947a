#include "cuda/runtime/stream.h"

#include <future>
#include <limits>
#include <map>
#include <mutex>

#include "cuda/runtime/compiler.h"
#include "cuda/runtime/disk_cache.h"
#include "cuda/runtime/driver.h"

namespace fusedops::cuda {

namespace {

thread_local long launch_count = 0;

}  // namespace

// A device's primary context and the kernels loaded for it. Both last as long as the process.
struct Device {
  using Key = std::pair<const Kernel*, std::array<int, Variant::kMaxSettings + 1>>;

  int handle = 0;
  Context primary = nullptr;
  std::mutex mutex;
  std::map<Key, Function> functions;

  static Device& at(int index) {
    static std::mutex mutex;
    static auto& devices = *new std::map<int, Device>;
    const std::lock_guard lock(mutex);
    Device& device = devices[index];
    if (device.primary == nullptr) {
      const Driver& driver = Driver::get();
      driver.check(driver.get_device(&device.handle, index), "finding the device");
      driver.check(driver.retain_primary_context(&device.primary, device.handle), "opening the device");
    }
    return device;
  }

  bool has_current_context() const {
    const Driver& driver = Driver::get();
    Context current = nullptr;
    driver.check(driver.current_context(&current), "finding the current device");
    if (current == nullptr || current == primary) return current != nullptr;
    int owner = 0;
    driver.check(driver.context_device(&owner), "finding the current device");
    return owner == handle;
  }

  static Key key_of(const Variant& variant) {
    Key key = {variant.kernel, {variant.threads}};
    for (int i = 0; i < variant.count; ++i) key.second[i + 1] = variant.settings[i].value;
    return key;
  }

  // Null unless it is loaded.
  Function find(const Variant& variant) {
    const std::lock_guard lock(mutex);
    const auto found = functions.find(key_of(variant));
    return found == functions.end() ? nullptr : found->second;
  }

  void add(const Variant& variant, const std::string& image) {
    const Driver& driver = Driver::get();
    const char* entry = variant.kernel->entry;
    Library library = nullptr;
    Function function = nullptr;
    driver.check(driver.load_library(&library, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0), entry);
    driver.check(driver.get_function(&function, library, entry), entry);
    driver.check(driver.set_attribute(kFunctionMaxDynamicShared, variant.shared_bytes, function, handle), entry);
    const std::lock_guard lock(mutex);
    functions.emplace(key_of(variant), function);
  }
};

Stream::Stream(int device, void* handle)
    : card_(Card::of_device(device)),
      device_(Device::at(device)),
      handle_(handle),
      switched_(!device_.has_current_context()) {
  const Driver& driver = Driver::get();
  if (switched_) driver.check(driver.push_context(device_.primary), "selecting the device");
}

Stream::~Stream() {
  Context ours = nullptr;
  if (switched_) Driver::get().pop_context(&ours);
}

// No lock is held meanwhile, so other threads keep launching.
void Stream::load(const std::vector<Variant>& variants) const {
  std::map<Device::Key, std::pair<const Variant*, std::future<std::string>>> pending;
  for (const Variant& variant : variants) {
    if (device_.find(variant) != nullptr || pending.count(Device::key_of(variant))) continue;
    pending[Device::key_of(variant)] = {&variant, std::async(std::launch::async, [&] {
                                          const Compiler& compiler = Compiler::of_torch();
                                          return cached_image(compiler, variant.source(card_.arch),
                                                              compiler.target_for(card_.capability));
                                        })};
  }
  for (auto& [key, build] : pending) device_.add(*build.first, build.second.get());
}

void Stream::launch(const Variant& variant, Grid grid, const void* params, const Relatives& relatives) const {
  const char* entry = variant.kernel->entry;
  if (grid.blocks > std::numeric_limits<int>::max() || variant.shared_bytes > card_.shared_bytes) {
    throw std::invalid_argument(std::string(entry) + ": the problem is too large for one launch on this card");
  }
  Function function = device_.find(variant);
  if (function == nullptr) {
    std::vector<Variant> variants = relatives ? relatives() : std::vector<Variant>();
    variants.push_back(variant);
    load(variants);
    function = device_.find(variant);
  }
  const Driver& driver = Driver::get();
  void* arguments[] = {const_cast<void*>(params)};
  const LaunchAttribute attributes[] = {{kLaunchEarly, {card_.launches_early}}, {kLaunchCluster, {grid.cluster, 1, 1}}};
  const LaunchConfig config = {{unsigned(grid.blocks), 1, 1},
                               {unsigned(variant.threads), 1, 1},
                               unsigned(variant.shared_bytes),
                               handle_,
                               attributes,
                               grid.cluster > 1 ? 2u : card_.launches_early};
  driver.check(driver.launch(&config, function, arguments, nullptr), entry);
  ++launch_count;
}

long Stream::launches() { return launch_count; }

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

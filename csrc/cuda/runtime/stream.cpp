#include "cuda/runtime/stream.h"

#include <future>
#include <limits>
#include <map>
#include <mutex>
#include <numeric>
#include <unordered_map>

#include "cuda/runtime/compiler.h"
#include "cuda/runtime/disk_cache.h"

namespace fusedops::cuda {

// A device's primary context and the kernels loaded for it. Both last as long as the process.
struct Device {
  using Key = std::pair<const Kernel*, std::array<int, Variant::kMaxSettings + 1>>;

  struct Hash {
    size_t operator()(const Key& key) const {
      return std::accumulate(key.second.begin(), key.second.end(), reinterpret_cast<size_t>(key.first),
                             [](size_t hash, int value) { return hash * 31 + value; });
    }
  };

  int handle = 0;
  Context primary = nullptr;
  std::mutex mutex;
  std::unordered_map<Key, Function, Hash> functions;

  static Device& at(int index) {
    thread_local std::pair<int, Device*> last = {-1, nullptr};
    if (last.first == index) return *last.second;
    static std::mutex mutex;
    static auto& devices = *new std::map<int, Device>;
    const std::lock_guard lock(mutex);
    Device& device = devices[index];
    if (device.primary == nullptr) {
      const Driver& driver = Driver::get();
      driver.check(driver.get_device(&device.handle, index), "finding the device");
      driver.check(driver.retain_primary_context(&device.primary, device.handle), "opening the device");
    }
    last = {index, &device};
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

int Launch::submit(const Card& card, void* stream, const void* params) const {
  void* arguments[] = {const_cast<void*>(params)};
  const LaunchAttribute attributes[] = {{kLaunchEarly, {card.launches_early}}, {kLaunchCluster, {grid.cluster, 1, 1}}};
  const LaunchConfig config = {{unsigned(grid.blocks), 1, 1},
                               {unsigned(threads), 1, 1},
                               unsigned(shared_bytes),
                               stream,
                               attributes,
                               grid.cluster > 1 ? 2u : card.launches_early};
  return Driver::get().launch(&config, function, arguments, nullptr);
}

Stream::Stream(int device, void* handle, LaunchLog* log)
    : card_(Card::of_device(device)),
      device_(Device::at(device)),
      handle_(handle),
      log_(log),
      switched_(!device_.has_current_context()) {
  const Driver& driver = Driver::get();
  if (switched_) driver.check(driver.push_context(device_.primary), "selecting the device");
}

Stream::~Stream() {
  Context ours = nullptr;
  if (switched_) Driver::get().pop_context(&ours);
}

bool Stream::is_primary(Context context) const { return context == device_.primary; }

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

void Stream::launch_bytes(const Variant& variant, Grid grid, const char* params, size_t bytes,
                          const Relatives& relatives) const {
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
  const Launch launch = {function, grid, variant.threads, variant.shared_bytes};
  Driver::get().check(launch.submit(card_, handle_, params), entry);
  if (log_ == nullptr) return;
  ++log_->count;
  if (log_->takes_notes) log_->notes.push_back({launch, {params, params + bytes}});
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

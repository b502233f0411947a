#include "cuda/runtime/compiler.h"

#include <link.h>

#include <algorithm>
#include <filesystem>

#include "common/library.h"
#include "cuda/runtime/sources.h"

namespace fusedops::cuda {
namespace {

namespace fs = std::filesystem;
using Program = struct OpaqueProgram*;

fs::path path_of(void* library) {
  link_map* map = nullptr;
  dlinfo(library, RTLD_DI_LINKMAP, &map);
  return map->l_name;
}

// torch's own CUDA runtime is the one among its library's dependencies: the process may hold another. NVIDIA's wheels
// put NVRTC beside that runtime (13) or in a sibling package (12). Other installs leave it to the system's loader.
std::string find_nvrtc() {
  void* torch = loaded_library("libtorch_cuda.so");
  const auto get_version = reinterpret_cast<int (*)(int*)>(torch ? dlsym(torch, "cudaRuntimeGetVersion") : nullptr);
  int version = 0;
  Dl_info runtime = {};
  if (get_version == nullptr || get_version(&version) != 0 || version < 12000 ||
      !dladdr(reinterpret_cast<void*>(get_version), &runtime)) {
    throw std::runtime_error("fusedops: the GPU kernels need NVRTC, and a torch for CUDA 12 or later that brings it");
  }
  const std::string name = "libnvrtc.so." + std::to_string(version / 1000);
  const fs::path folder = fs::path(runtime.dli_fname).parent_path();
  for (const fs::path& candidate : {folder / name, folder / "../../cuda_nvrtc/lib" / name}) {
    if (fs::exists(candidate)) return candidate;
  }
  return name;
}

// Orin, its sibling, and Thor under both of its numbers.
bool is_tegra(int capability) { return capability == 87 || capability == 88 || capability == 101 || capability == 110; }

void* open_nvrtc(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_LAZY);
  if (library == nullptr) {
    throw std::runtime_error(std::string("fusedops: cannot open NVRTC, which compiles the GPU kernels (") + dlerror() +
                             "). Reinstall torch with its NVIDIA dependencies");
  }
  return library;
}

}  // namespace

struct Compiler::Api {
  void* library;
  int (*version)(int*, int*) = Symbol(library, "nvrtcVersion");
  int (*count_capabilities)(int*) = Symbol(library, "nvrtcGetNumSupportedArchs");
  int (*capabilities)(int*) = Symbol(library, "nvrtcGetSupportedArchs");
  int (*create)(Program*, const char*, const char*, int, const char* const*,
                const char* const*) = Symbol(library, "nvrtcCreateProgram");
  int (*compile)(Program, int, const char* const*) = Symbol(library, "nvrtcCompileProgram");
  int (*destroy)(Program*) = Symbol(library, "nvrtcDestroyProgram");

  // `what` is ProgramLog, CUBIN or PTX.
  std::string read(Program program, const std::string& what) const {
    int (*get_size)(Program, size_t*) = Symbol(library, ("nvrtcGet" + what + "Size").c_str());
    int (*get)(Program, char*) = Symbol(library, ("nvrtcGet" + what).c_str());
    size_t size = 0;
    get_size(program, &size);
    std::string bytes(size, '\0');
    get(program, bytes.data());
    return bytes;
  }
};

Compiler::Compiler(const std::string& library_path) : api_(new Api{open_nvrtc(library_path)}) {
  int major = 0, minor = 0, count = 0;
  api_->version(&major, &minor);
  version_ = std::to_string(major) + "." + std::to_string(minor);

  // NVRTC asks the loader for its built-ins by bare name, which finds nothing in a wheel's folder unless they are open.
  dlopen((path_of(api_->library).parent_path() / ("libnvrtc-builtins.so." + version_)).c_str(), RTLD_LAZY);

  api_->count_capabilities(&count);
  capabilities_.resize(count);
  api_->capabilities(capabilities_.data());
}

Compiler::~Compiler() = default;

const Compiler& Compiler::of_torch() {
  static const Compiler compiler(find_nvrtc());
  return compiler;
}

std::string Compiler::target_for(int capability) const {
  int nearest = 0;
  for (const int known : capabilities_) {
    if (known == capability || (known < capability && !is_tegra(known))) nearest = std::max(nearest, known);
  }
  if (nearest == 0) {
    throw std::runtime_error("fusedops: NVRTC " + version_ + " cannot compile for sm_" + std::to_string(capability));
  }
  // A cubin runs within its major version, but on Tegra only where it was built for. Otherwise the driver compiles PTX.
  const bool has_cubin = is_tegra(capability) ? nearest == capability : nearest / 10 == capability / 10;
  if (!has_cubin) return "compute_" + std::to_string(nearest);
  return "sm_" + std::to_string(nearest) + (capability == 90 ? "a" : "");
}

std::vector<std::string> Compiler::options_for(const std::string& target) {
  return {"--gpu-architecture=" + target, "--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v"};
}

Compiled Compiler::compile(const std::string& source, const std::string& target) const {
  const std::vector<std::string> options = options_for(target);
  std::vector<const char*> arguments;
  for (const std::string& option : options) arguments.push_back(option.c_str());

  Program program = nullptr;
  const bool failed = api_->create(&program, source.c_str(), "variant.cu", kSourceCount, kSourceTexts, kSourceNames) ||
                      api_->compile(program, int(arguments.size()), arguments.data());
  Compiled compiled;
  compiled.log = api_->read(program, "ProgramLog").c_str();
  if (!failed) compiled.image = api_->read(program, target.rfind("sm_", 0) == 0 ? "CUBIN" : "PTX");
  api_->destroy(&program);
  if (failed) {
    throw std::runtime_error("fusedops: NVRTC " + version_ + " failed to compile a kernel for " + target + ":\n" +
                             source + compiled.log);
  }
  return compiled;
}

}  // namespace fusedops::cuda

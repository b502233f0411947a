// An entry is the full key, a checksum of the image, and the image. It is written under a unique name and renamed into
// place, so that processes can share the cache without a lock.
#include "cuda/runtime/disk_cache.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <random>
#include <sstream>
#include <string_view>

#include "cuda/runtime/sources.h"

namespace fusedops::cuda {
namespace {

namespace fs = std::filesystem;

constexpr size_t kChecksumLength = 16;
std::atomic<long> hits, compiles;

std::string checksum(std::string_view bytes) {
  char text[kChecksumLength + 1];
  std::snprintf(text, sizeof(text), "%016zx", std::hash<std::string_view>()(bytes));
  return text;
}

fs::path directory() {
  const std::pair<const char*, const char*> places[] = {
      {"FUSEDOPS_CACHE_DIR", ""}, {"XDG_CACHE_HOME", "/fusedops"}, {"HOME", "/.cache/fusedops"}};
  for (const auto& [variable, below] : places) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return std::string(value) + below;
  }
  return {};
}

std::optional<std::string> read_entry(const fs::path& path, const std::string& key) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string entry = contents.str();
  if (entry.size() <= key.size() + kChecksumLength || entry.compare(0, key.size(), key) != 0) return std::nullopt;
  std::string image = entry.substr(key.size() + kChecksumLength);
  if (entry.compare(key.size(), kChecksumLength, checksum(image)) != 0) return std::nullopt;
  return image;
}

void write_entry(const fs::path& path, const std::string& key, const std::string& image) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  const fs::path draft = path.string() + "." + std::to_string(std::random_device()());
  std::ofstream file(draft, std::ios::binary);
  file << key << checksum(image) << image;
  file.close();
  if (file) fs::rename(draft, path, ignored);
  fs::remove(draft, ignored);
}

}  // namespace

CacheState cache_state() { return {directory(), hits, compiles}; }

std::string cached_image(const Compiler& compiler, const std::string& source, const std::string& target) {
  std::string key = std::string("fusedops ") + kSourceDigest + " nvrtc " + compiler.version();
  for (const std::string& option : Compiler::options_for(target)) key += " " + option;
  key += "\n" + source;

  const fs::path folder = directory(), path = folder / (checksum(key) + ".kernel");
  if (std::optional<std::string> image = folder.empty() ? std::nullopt : read_entry(path, key)) {
    ++hits;
    return *image;
  }
  const std::string image = compiler.compile(source, target).image;
  ++compiles;
  if (!folder.empty()) write_entry(path, key, image);
  return image;
}

}  // namespace fusedops::cuda

// NVRTC, opened at run time.
#pragma once

#include <memory>
#include <string>
#include <vector>

namespace fusedops::cuda {

struct Compiled {
  std::string image;  // a cubin, or PTX for a card newer than the compiler
  std::string log;    // with each kernel's registers and spills
};

class Compiler {
 public:
  explicit Compiler(const std::string& library_path);
  ~Compiler();

  // The NVRTC of the same major version as the CUDA that torch was built for.
  static const Compiler& of_torch();

  const std::string& version() const { return version_; }

  // The nearest target that a card of this compute capability (10 * major + minor) can run.
  std::string target_for(int capability) const;

  static std::vector<std::string> options_for(const std::string& target);

  Compiled compile(const std::string& source, const std::string& target) const;

 private:
  struct Api;
  std::unique_ptr<Api> api_;
  std::string version_;
  std::vector<int> capabilities_;
};

}  // namespace fusedops::cuda

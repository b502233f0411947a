#include "cuda/runtime/variant.h"

namespace fusedops::cuda {

std::string Variant::name() const {
  std::string text = kernel->entry;
  for (int i = 0; i < count; ++i) text += std::string(" ") + settings[i].name + "=" + std::to_string(settings[i].value);
  return text;
}

std::string Variant::source(int arch) const {
  std::string text = "#include \"common/linear.h\"\nnamespace fusedops {\nstruct Config {\n";
  const auto define = [&text](const Setting& setting) {
    text += std::string("  static constexpr auto ") + setting.name + " = " + setting.type + "(" +
            std::to_string(setting.value) + ");\n";
  };
  define({"kArch", arch});
  define({"kThreads", threads});
  for (int i = 0; i < count; ++i) define(settings[i]);
  return text + "};\n}\n#include \"" + kernel->file + "\"\n";
}

}  // namespace fusedops::cuda

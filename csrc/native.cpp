// The Python module fusedops._native: what is not a tensor op. The ops' library loads without it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/kernels.h"
#include "cuda/launch/launch.h"
#include "cuda/runtime/disk_cache.h"
#include "cuda/runtime/sources.h"

namespace py = pybind11;
using namespace fusedops;
using namespace fusedops::cuda;

PYBIND11_MODULE(_native, module) {
  using Unlocked = py::call_guard<py::gil_scoped_release>;

  module.attr("source_digest") = std::string(kSourceDigest);
  module.def("cpu_instruction_set", [] { return cpu::kernels().name; });
  module.def("cpu_takes_long_products", cpu::takes_long_products);

  py::class_<CacheState>(module, "CacheState")
      .def_readonly("directory", &CacheState::directory)
      .def_readonly("hits", &CacheState::hits)
      .def_readonly("compiles", &CacheState::compiles);
  module.def("cache_state", &cache_state);

  py::class_<Card>(module, "Card")
      .def_static("of_device", [](int index) { return Card::of_device(index); })
      .def_static("typical", &Card::typical)
      .def_readonly("capability", &Card::capability)
      .def_readonly("arch", &Card::arch)
      .def_readonly("shared_bytes", &Card::shared_bytes)
      .def("attention_obstacle", [](const Card& card, const std::string& dtype) {
        return attention_obstacle(dtype == "float32"   ? Dtype::kFloat32
                                  : dtype == "float16" ? Dtype::kFloat16
                                                       : Dtype::kBFloat16,
                                  card);
      });

  py::class_<CatalogEntry>(module, "Variant")
      .def_property_readonly("name", [](const CatalogEntry& entry) { return entry.variant.name(); })
      .def_property_readonly("shared_bytes", [](const CatalogEntry& entry) { return entry.variant.shared_bytes; })
      .def_readonly("hot", &CatalogEntry::hot)
      .def("source", [](const CatalogEntry& entry, const Card& card) { return entry.variant.source(card.arch); });
  module.def("catalog", &catalog);

  py::class_<Compiler>(module, "Compiler")
      .def(py::init<const std::string&>())
      .def_static("of_torch", &Compiler::of_torch, py::return_value_policy::reference)
      .def_property_readonly("version", &Compiler::version)
      .def("target_for", &Compiler::target_for)
      .def(
          "log",
          [](const Compiler& compiler, const std::string& source, const std::string& target) {
            return compiler.compile(source, target).log;
          },
          Unlocked())
      .def("cached_image", [](const Compiler& compiler, const std::string& source, const std::string& target) {
        return py::bytes(cached_image(compiler, source, target));
      });
}

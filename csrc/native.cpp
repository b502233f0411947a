// The Python module fusedops._native: what is not a tensor op. The ops' library loads without it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/kernels.h"
#include "cuda/kernels/launch_params.h"
#include "cuda/launch/alignment.h"
#include "cuda/launch/experts.h"
#include "cuda/runtime/disk_cache.h"
#include "cuda/runtime/sources.h"
#include "ops/errors.h"
#include "ops/limits.h"
#include "ops/precision.h"
#include "ops/run.h"

namespace py = pybind11;
using namespace fusedops;
using namespace fusedops::cuda;

namespace {

// pybind11 calls `set_error` as this leaves torch's bindings. Asking torch for the same memory gives its own error,
// with its figures. That may succeed, now that the op's other results are freed.
class AllocationError : public py::builtin_exception {
 public:
  explicit AllocationError(const ops::FailedAllocation& failed)
      : builtin_exception(failed.op + ": out of memory"), failed_(failed) {}

  void set_error() const override {
    if (PyErr_Occurred() != nullptr) return;  // under a dispatch mode, torch's error has come through Python
    const py::module_ torch = py::module_::import("torch");
    std::vector<int64_t> bytes = failed_.sizes;
    bytes.push_back(failed_.element_bytes);
    try {
      torch.attr("empty")(bytes, py::arg("dtype") = torch.attr("uint8"), py::arg("device") = failed_.device);
      PyErr_SetString(torch.attr("OutOfMemoryError").ptr(), what());
    } catch (py::error_already_set& error) {
      error.restore();
    }
  }

 private:
  ops::FailedAllocation failed_;
};

Dtype dtype_named(const std::string& name) {
  return name == "float32" ? Dtype::kFloat32 : name == "float16" ? Dtype::kFloat16 : Dtype::kBFloat16;
}

void add_limits(py::module_& module) {
  module.attr("MAX_HEAD_SIZE") = kMaxHeadDim;
  module.attr("MIN_SOFTCAP") = kMinSoftcap;
  module.attr("MAX_SOFTCAP") = kMaxSoftcap;
  module.attr("MAX_DECODE_QUERIES") = DecodeParams::kMaxQueries;
  module.attr("PLAN_BLOCK_QUERIES") = MaskPlan::kBlockQueries;
  module.attr("PLAN_BLOCK_KEYS") = MaskPlan::kBlockKeys;
  module.attr("PLAN_BLOCK_WORDS") = MaskPlan::kBlockWords;
  module.attr("PLAN_BLOCK_BYTES") = sizeof(MaskPlan::Flags);
  module.attr("MAX_EXPERTS") = kMaxExperts;
  module.attr("MAX_CHOSEN") = Choice::kMaxChosen;
  module.attr("MAX_SIBLINGS") = kMaxSiblings;
  module.attr("VECTOR_ELEMENTS") = kWidestAccess / size_of(Dtype::kFloat16);
  module.attr("MAX_FEW_ROWS") = FewRowsParams::kMaxRows;
  module.attr("MAX_HOPPER_FEW_ROWS") = HopperFewRowsParams::kMaxRows;
  module.attr("MIN_SHORT_ROWS") = cpu::kMinShortRows;
  module.attr("MAX_SHORT_ROWS") = cpu::kMaxShortRows;
  module.attr("FLOAT8_STEP") = kFloat8Step;
  module.attr("SHORT_DEPTH") = kShortDepth;
  module.attr("ROTATED_HEAD_SIZES") = kRotatedHeadDims;
  module.attr("LIBRARY_REACH_BYTES") = ops::kLibraryReachBytes;
  module.attr("SEEDS") = ops::kSeeds;
}

// A long run on the CPU still stops for Ctrl-C.
void execute(const ops::Run& run, const std::vector<int64_t>& sizes, bool is_profiling) {
  {
    const py::gil_scoped_release unlocked;
    run.execute(sizes, is_profiling, [] {
      const py::gil_scoped_acquire locked;
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    });
  }
  ops::Run::drop_inputs();
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using Unlocked = py::call_guard<py::gil_scoped_release>;

  ops::on_failed_allocation = [](const ops::FailedAllocation& failed) { throw AllocationError(failed); };
  ops::on_bad_argument = [](const char* message) { throw py::value_error(message); };
  add_limits(module);
  module.attr("source_digest") = std::string(kSourceDigest);
  module.def("cpu_instruction_set", [] { return cpu::kernels().name; });
  module.def("allows_tf32", ops::allows_tf32);
  module.def("cpu_takes_long_products", cpu::takes_long_products);
  module.def("cpu_takes_pair_products", [] { return cpu::kernels().pair_product != nullptr; });

  py::class_<ops::Run>(module, "Run")
      .def(py::init<const std::vector<ops::StepText>&, int, int, std::vector<int>>())
      .def_static("has_op", &ops::Run::has_op)
      .def_property_readonly("replayed_calls", &ops::Run::replayed_calls)
      .def("execute", &execute);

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
      .def_readonly("sms", &Card::sms)
      .def_readonly("shared_bytes", &Card::shared_bytes)
      .def("attention_obstacle",
           [](const Card& card, const std::string& dtype) { return attention_obstacle(dtype_named(dtype), card); })
      .def("experts_obstacle",
           [](const Card& card, const std::string& dtype) { return experts_obstacle(dtype_named(dtype), card); })
      .def("attention_backward_fits", [](const Card& card, const std::string& dtype, int head_dim, int value_dim) {
        return attention_backward_fits(dtype_named(dtype), head_dim, value_dim, card);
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

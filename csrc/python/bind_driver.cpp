// NVRTC, the CUDA driver, and the counts of what they have done.

#include "driver/compiling.h"
#include "driver/fixed_kernels.h"
#include "driver/gpu.h"
#include "driver/nvrtc_compiler.h"
#include "driver/nvrtc_search.h"
#include "executor/devices.h"
#include "python/bindings.h"
#include "support/stats.h"

namespace nvfuser::python {
namespace {

using namespace py::literals;

/// It uses Python's hooks, because pthread_atfork would hold a lock that loading a library may need.
void prepare_for_fork_and_exit() {
  const py::cpp_function resume(&resume_compiling);
  py::module_::import("os").attr("register_at_fork")(
      "before"_a = py::cpp_function(&pause_compiling, py::call_guard<py::gil_scoped_release>()),
      "after_in_parent"_a = resume, "after_in_child"_a = resume);
  Py_AtExit(&stop_compiling);
}

}  // namespace

void bind_driver(py::module_& module) {
  prepare_for_fork_and_exit();
  module.def("set_package_folders", &set_package_folders);
  module.def("nvrtc_library", [] { return std::pair(nvrtc_version(), nvrtc_folder().lexically_normal().string()); });
  module.def("is_built_with_cuda", &is_built_with_cuda);
  module.def("driver_version", &driver_version);
  module.def("embedded_architectures", &embedded_architectures);
  module.def("target_of", [](int device) { return device_at(device).planned_target(); });
  module.def("real_target_of", [](int device) { return device_at(device).target(); });
  module.def("forget_kernels", [](int device) { device_at(device).forget_kernels(); });
  module.def("replayed_lowerings", [] { return stats().replayed_lowerings.load(); });
  module.def("kernel_unloads", [] { return stats().kernel_unloads.load(); });
  module.def("stats", [] {
    const Stats& counts = stats();
    return py::dict(
        "kernel_launches"_a = counts.kernel_launches.load(), "library_calls"_a = counts.library_calls.load(),
        "nvrtc_compiles"_a = counts.nvrtc_compiles.load(), "emulator_compiles"_a = counts.emulator_compiles.load(),
        "disk_cache_hits"_a = counts.disk_cache_hits.load(), "tuning_trials"_a = counts.tuning_trials.load());
  });
  module.def("count_library_call", [] { ++stats().library_calls; });
}

}  // namespace nvfuser::python

// The built-in schedulers and their parameters.

#include <pybind11/native_enum.h>

#include "python/torch_reader.h"
#include "upstream/applied_schedule.h"
#include "upstream/classification.h"
#include "upstream/parameter_translation.h"

namespace nvfuser::python {
namespace {

using namespace py::literals;

template <class Params>
size_t hash_of(const Params& params) {
  return std::hash<std::string>()(params.toString());
}

std::optional<int> device_index(py::handle device) {
  return py::module_::import("nvfuser._support.devices").attr("device_index")(device).cast<std::optional<int>>();
}

void bind_launch_params(py::module_& module) {
  py::class_<LaunchParams> launch(module, "LaunchParams",
                                  "The sizes of a grid and its blocks. An unset one reads as 1.");
  launch
      .def(py::init<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t>(), "gdimx"_a = -1, "gdimy"_a = -1,
           "gdimz"_a = -1, "bdimx"_a = -1, "bdimy"_a = -1, "bdimz"_a = -1)
      .def(py::init<const LaunchParams&>())
      .def("__eq__", &LaunchParams::operator==, py::is_operator())
      .def("__repr__", &LaunchParams::toString);
  for (const auto& size : kLaunchSizes) {
    launch.def_property(
        size.first, [type = size.second](const LaunchParams& self) { return self.getDim(type); },
        [type = size.second](LaunchParams& self, int64_t value) { self.bind(value, type); });
  }
}

void bind_compile_params(py::module_& module) {
  const CompileParams defaults;
  py::class_<CompileParams>(module, "CompileParams")
      .def(py::init([](std::optional<DataType> index_type, int64_t maxrregcount, bool enable_magic_zero,
                       bool enable_ptxas_verbose, py::handle device, std::vector<std::string> include_paths) {
             return CompileParams{index_type,           maxrregcount,         enable_magic_zero,
                                  enable_ptxas_verbose, device_index(device), std::move(include_paths)};
           }),
           "index_type"_a = defaults.index_type, "maxrregcount"_a = defaults.maxrregcount,
           "enable_magic_zero"_a = defaults.enable_magic_zero, "enable_ptxas_verbose"_a = defaults.enable_ptxas_verbose,
           "device"_a = py::none(), "include_paths"_a = defaults.include_paths)
      .def_property(
          "device",
          [](const CompileParams& self) -> py::object {
            const py::object device = py::module_::import("torch").attr("device");
            if (!self.device) return py::none();
            return *self.device == Argument::kCpu ? device("cpu") : device("cuda", *self.device);
          },
          [](CompileParams& self, py::handle device) { self.device = device_index(device); })
      .def_readwrite("include_paths", &CompileParams::include_paths)
      .def("hash", &hash_of<CompileParams>, "It is the same for equal parameters.")
      .def_readwrite("index_type", &CompileParams::index_type)
      .def_readwrite("maxrregcount", &CompileParams::maxrregcount)
      .def_readwrite("enable_magic_zero", &CompileParams::enable_magic_zero)
      .def_readwrite("enable_ptxas_verbose", &CompileParams::enable_ptxas_verbose)
      .def("__eq__", &CompileParams::operator==, py::is_operator())
      .def("__repr__", &CompileParams::toString);
}

void bind_heuristic_params(py::module_& module) {
  py::class_<HeuristicParams>(module, "HeuristicParams",
                              "The planner's choices. One that is changed is honoured, or refused by name.")
      .def_readonly("scheduler_type", &HeuristicParams::scheduler_type)
      .def_readwrite("lparams", &HeuristicParams::lparams)
      .def_readwrite("cparams", &HeuristicParams::cparams)
      .def("hash", &hash_of<HeuristicParams>, "It is the same for equal parameters.")
      .def("__copy__", &HeuristicParams::clone)
      .def("__eq__", &HeuristicParams::sameAs, py::is_operator())
      .def("__repr__", &HeuristicParams::toString);
  py::class_<PointwiseParams, HeuristicParams>(module, "PointwiseParams")
      .def(py::init<>())
      .def_readwrite("break_point", &PointwiseParams::break_point)
      .def_readwrite("split_block", &PointwiseParams::split_block)
      .def_readwrite("split_grid_y_dim", &PointwiseParams::split_grid_y_dim)
      .def_readwrite("flip_grid_binding", &PointwiseParams::flip_grid_binding)
      .def_readwrite("vectorization_factor", &PointwiseParams::vectorization_factor)
      .def_readwrite("unroll_factor_inner", &PointwiseParams::unroll_factor_inner)
      .def_readwrite("unroll_factor_outer", &PointwiseParams::unroll_factor_outer);
  py::class_<ReductionParams, HeuristicParams>(module, "ReductionParams")
      .def(py::init<>())
      .def_readwrite("vectorization_factor", &ReductionParams::vectorization_factor)
      .def_readwrite("unroll_factor", &ReductionParams::unroll_factor)
      .def_readwrite("threads_per_row", &ReductionParams::threads_per_row)
      .def_readwrite("threads_per_block", &ReductionParams::threads_per_block)
      .def_readwrite("cluster_size", &ReductionParams::cluster_size)
#define NVF_FIELD(Type, name, initial) .def_readwrite(#name, &ReductionParams::name)
#include "upstream/reduction_fields.def"
#undef NVF_FIELD
      .def_readwrite("schedule_3D", &ReductionParams::schedule_3d)
      .def_readwrite("is_resident", &ReductionParams::is_resident);
}

Schedulers schedulers_for(const Fusion& fusion, py::handle inputs, const Options& options, int device) {
  std::vector<Shape> storage;
  return {fusion, TorchReader::instance().describe(inputs, storage).values, options, device};
}

}  // namespace

void bind_schedulers(py::module_& module) {
  py::native_enum<SchedulerType> types(module, "SchedulerType", "enum.Enum");
  for (uint8_t i = 0; i <= static_cast<uint8_t>(SchedulerType::Resize); ++i)
    types.value(format_as(static_cast<SchedulerType>(i)), static_cast<SchedulerType>(i));
  types.finalize();
  bind_launch_params(module);
  bind_compile_params(module);
  bind_heuristic_params(module);
  py::class_<Schedulers>(module, "Schedulers")
      .def(py::init(&schedulers_for))
      .def("compatible", &Schedulers::compatible)
      .def("can_schedule", &Schedulers::can_schedule, "scheduler_type"_a)
      .def("propose", &Schedulers::propose, "scheduler_type"_a);
  module.def("apply_scheduler", &apply_scheduler);
  module.def("applied_scheduler", [](const Fusion& fusion) {
    const std::shared_ptr<const HeuristicParams> params = applied_scheduler(fusion);
    return params ? params->clone() : nullptr;
  });
  module.def("is_scheduled", &is_scheduled);
}

}  // namespace nvfuser::python

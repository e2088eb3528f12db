#include "compiler/compile.h"
#include "driver/cache_eviction.h"
#include "driver/fixed_kernels.h"
#include "driver/gpu.h"
#include "driver/nvrtc_compiler.h"
#include "driver/nvrtc_search.h"
#include "emulator/emulator.h"
#include "executor/executor.h"
#include "explain/dump.h"
#include "graph/bind.h"
#include "plan/propose.h"
#include "python/program.h"
#include "python/torch_bridge.h"
#include "support/environment.h"
#include "support/stats.h"
#include "upstream/heuristics.h"
#include "upstream/kernel_text.h"

namespace nvfuser::python {
namespace {

using namespace py::literals;

int device_for(const Executor& executor, const Arguments& arguments, std::optional<int> requested) {
  const std::optional<int> found = executor.device_of(arguments.values, requested);
  return found ? *found : TorchBridge::instance().device_without_tensors(requested);
}

Device& device_at(int index) { return index == Argument::kCpu ? emulator::device() : gpu(index); }

bool is_emulating() { return environment_lists("NVFUSER_ENABLE", "emulate"); }

/// Returns None, having checked the inputs, if they are for the reference evaluator.
py::object run(Executor& executor, py::handle inputs, std::optional<int> requested, bool always_emulates,
               const Program::Observer& observer) {
  TorchBridge& torch = TorchBridge::instance();
  const Arguments arguments = torch.read(inputs);
  const int index = device_for(executor, arguments, requested);
  const bool is_on_cpu = index == Argument::kCpu;
  if (is_on_cpu && !always_emulates && !is_emulating()) {
    bind_arguments(executor.fusion(), arguments.values);
    return py::none();
  }
  std::vector<HostTensor> results = executor.execute(arguments.values, device_at(index), torch, observer);
  py::list outputs(results.size());
  for (Py_ssize_t i = 0; HostTensor& result : results) {
    PyList_SET_ITEM(outputs.ptr(), i++, static_cast<PyObject*>(result.handle.release()));
  }
  return outputs;
}

/// The warm call. It also returns None, having done nothing, if autograd has to hear of the call.
py::object execute(Executor& executor, py::handle inputs, std::optional<int> requested) {
  return TorchBridge::instance().autograd_is_watching(inputs) ? py::none()
                                                              : run(executor, inputs, requested, false, nullptr);
}

std::shared_ptr<Program> program_for(Executor& executor, py::handle inputs, std::optional<int> requested) {
  const Arguments arguments = TorchBridge::instance().read(inputs);
  Device& device = device_at(device_for(executor, arguments, requested));
  return std::const_pointer_cast<Program>(executor.program_for(arguments.values, device, TorchBridge::instance()));
}

/// Compiles without running, for the emulator if the inputs are on the CPU.
void prepare(Executor& executor, py::handle inputs, std::optional<int> requested, const LaunchParams& constraints) {
  TorchBridge& torch = TorchBridge::instance();
  const Arguments arguments = torch.read(inputs);
  Device& device = device_at(device_for(executor, arguments, requested));
  check_launch(executor.fusion(), *executor.prepare(arguments.values, device, torch), constraints);
}

py::bytes signature_of(const Executor& executor, py::handle inputs, std::optional<int> requested) {
  const Arguments arguments = TorchBridge::instance().read(inputs);
  const auto signature = executor.signature_of(arguments.values, device_for(executor, arguments, requested));
  return {reinterpret_cast<const char*>(signature.data()), signature.size() * sizeof(signature[0])};
}

Program compile_for(const Executor& executor, py::handle inputs, const Target& target) {
  std::vector<Shape> storage;
  const Arguments arguments = TorchBridge::instance().describe(inputs, storage);
  check_arguments(executor.fusion(), arguments.values);
  Device absent(0, target);
  return compile(executor.fusion(), arguments.values, executor.options(), absent, {}, TorchBridge::instance());
}

std::vector<std::vector<int64_t>> stored_tensors(const Executor& executor, py::handle inputs) {
  std::vector<Shape> storage;
  const Arguments arguments = TorchBridge::instance().describe(inputs, storage);
  check_arguments(executor.fusion(), arguments.values);
  return stored_by_step(executor.fusion(), arguments.values, executor.options());
}

/// The candidates for a fusion's first kernel.
std::vector<Choices> first_candidates(const Executor& executor, py::handle inputs, const Target& target) {
  std::vector<Shape> storage;
  const Arguments arguments = TorchBridge::instance().describe(inputs, storage);
  const Partitioned fusion = partition_fusion(executor.fusion(), arguments.values, executor.options(), target, {});
  const auto is_kernel = [&](const Segment& segment) { return !segment.is_library_call(fusion.graph); };
  const auto first = std::ranges::find_if(fusion.parts.segments, is_kernel);
  if (first == fusion.parts.segments.end()) return {};
  return candidates(fusion.graph, workload_of(fusion, *first), target);
}

/// The sizes of each tensor, by its name, having checked all that a run would.
std::unordered_map<int64_t, Shape> sizes_of_tensors(const Fusion& fusion, py::handle inputs) {
  std::vector<Shape> storage;
  const BoundFusion bound = bind_arguments(fusion, TorchBridge::instance().describe(inputs, storage).values, true);
  std::unordered_map<int64_t, Shape> sizes;
  for (const auto& [tensor, node] : bound.tensors) sizes[tensor->name()] = bound.graph[node].shape;
  return sizes;
}

void bind_options(py::module_& module) {
  py::class_<Target>(module, "Target")
      .def(py::init(&Target::named), "name"_a)
      .def_readwrite("architecture", &Target::architecture)
      .def_readwrite("sm_count", &Target::sm_count)
      .def_readwrite("threads_per_sm", &Target::threads_per_sm)
      .def_readwrite("threads_per_block", &Target::threads_per_block)
      .def_readwrite("shared_bytes_per_block", &Target::shared_bytes_per_block)
      .def_readwrite("cluster_size", &Target::cluster_size)
      .def_readwrite("bytes_per_second", &Target::bytes_per_second);
  py::class_<Choices>(module, "Choices").def("__repr__", &Choices::to_string);
  py::class_<Constraints>(module, "Constraints")
      .def(py::init())
      .def_readwrite("unroll", &Constraints::unroll)
      .def("fix", [](Constraints& self, const Choices& choices) { self.fixed = choices; })
      .def("__bool__", [](const Constraints& self) { return self.unroll != 0 || self.fixed.index() != 0; });
  py::class_<Options>(module, "Options")
      .def(py::init(&Options::from_environment))
      .def(py::init<const Options&>())
      .def_readwrite("compile_params", &Options::compile_params)
      .def_readwrite("auto_schedule", &Options::auto_schedule)
      .def_readwrite("hardware_math", &Options::hardware_math)
      .def_readwrite("fma", &Options::fma)
      .def_readwrite("kernel_lineinfo", &Options::kernel_lineinfo)
      .def_readwrite("kernel_debug", &Options::kernel_debug)
      .def_readwrite("target", &Options::target)
      .def_readwrite("dump", &Options::dump)
      .def_readwrite("constraints", &Options::constraints);
}

void bind_errors(py::module_& module) {
  // The Python layer adds a script to these two.
  py::register_local_exception<CompileError>(module, "CompileError", PyExc_RuntimeError);
  py::register_local_exception<InternalError>(module, "InternalError", PyExc_RuntimeError);
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const GpuOutOfMemory& error) {
      py::set_error(py::module_::import("torch").attr("OutOfMemoryError"), error.what());
    }
  });
}

/// Python's hooks, not pthread_atfork: that would hold a lock that loading a library may need.
void prepare_for_fork_and_exit() {
  const py::cpp_function resume(&resume_compiling);
  py::module_::import("os").attr("register_at_fork")(
      "before"_a = py::cpp_function(&pause_compiling, py::call_guard<py::gil_scoped_release>()),
      "after_in_parent"_a = resume, "after_in_child"_a = resume);
  Py_AtExit(&stop_compiling);
}

}  // namespace

void bind_runtime(py::module_& module) {
  bind_errors(module);
  prepare_for_fork_and_exit();
  bind_options(module);
  bind_program(module);
  py::class_<Executor>(module, "Executor")
      .def(py::init<const Fusion&, const Options&>())
      .def("execute", &execute)
      .def("run",
           [](Executor& executor, py::handle inputs, std::optional<int> requested, bool emulates, py::handle recorder) {
             return run(executor, inputs, requested, emulates, recorder.is_none() ? nullptr : observer_for(recorder));
           })
      .def("prepare", &prepare)
      .def("signature_of", &signature_of)
      .def("program_for", &program_for)
      .def("compile_for", &compile_for)
      .def("candidates", &first_candidates)
      .def("partition", &stored_tensors)
      .def("last_program",
           [](Executor& executor) { return std::const_pointer_cast<Program>(executor.last_program()); });
  module.def("autograd_is_watching",
             [](py::handle inputs) { return TorchBridge::instance().autograd_is_watching(inputs); });
  module.def("check_inputs", [](py::handle inputs) { TorchBridge::instance().read(inputs); });
  module.def("kernel_text", &kernel_text);
  module.def("sizes_of_tensors", &sizes_of_tensors);
  module.def("set_package_folders", &set_package_folders);
  module.def("dump_names", &Dump::names);
  module.def("nvrtc_library", [] { return std::pair(nvrtc_version(), nvrtc_folder().lexically_normal().string()); });
  module.def("is_built_with_cuda", &is_built_with_cuda);
  module.def("driver_version", &driver_version);
  module.def("embedded_architectures", &embedded_architectures);
  module.def("cache_directory",
             [] { return py::module_::import("os").attr("fsdecode")(py::bytes(cache_directory().string())); });
  module.def("is_emulating", &is_emulating);
  module.def("target_of", [](int device) { return device_at(device).target(); });
  module.def("forget_kernels", [](int device) { device_at(device).forget_kernels(); });
  module.def("cache_contents", [] {
    const auto [kernels, debugging_files, bytes] = cache_contents(cache_directory());
    return std::tuple(kernels, debugging_files, bytes, cache_byte_limit());
  });
  module.def("clear_cache", [] { clear_cache(cache_directory()); });
  module.def("environment_lists", &environment_lists);
  module.def("kernel_unloads", [] { return stats().kernel_unloads.load(); });
  module.def("stats", [] {
    const Stats& counts = stats();
    return py::dict("kernel_launches"_a = counts.kernel_launches.load(),
                    "library_calls"_a = counts.library_calls.load(), "nvrtc_compiles"_a = counts.nvrtc_compiles.load(),
                    "emulator_compiles"_a = counts.emulator_compiles.load(),
                    "disk_cache_hits"_a = counts.disk_cache_hits.load());
  });
}

}  // namespace nvfuser::python

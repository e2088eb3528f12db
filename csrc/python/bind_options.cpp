#include "compiler/options.h"
#include "executor/devices.h"
#include "explain/dump.h"
#include "plan/product_plan.h"
#include "python/bindings.h"
#include "support/environment.h"

namespace nvfuser::python {

using namespace py::literals;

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
  py::class_<Choices>(module, "Choices")
      .def_readwrite("most_threads", &Choices::most_threads)
      .def("__repr__", &Choices::to_string);
  py::class_<ProductChoices>(module, "ProductChoices")
      .def_readwrite("runs", &ProductChoices::runs)
      .def_readwrite("tiles_in_block", &ProductChoices::tiles_in_block)
      .def_readwrite("loads_early", &ProductChoices::loads_early)
      .def_readwrite("reloads_each_run", &ProductChoices::reloads_each_run)
      .def_readwrite("preloads_epilogue", &ProductChoices::preloads_epilogue)
      .def("__repr__", &ProductChoices::to_string);
  py::class_<MatmulChoices>(module, "MatmulChoices")
      .def_readonly("bands", &MatmulChoices::bands)
      .def_readonly("columns", &MatmulChoices::columns)
      .def_readonly("epilogue_warps", &MatmulChoices::epilogue_warps)
      .def_readonly("cluster_down", &MatmulChoices::cluster_down)
      .def_readonly("cluster_across", &MatmulChoices::cluster_across)
      .def_readwrite("unroll", &MatmulChoices::unroll)
      .def_readwrite("band", &MatmulChoices::band)
      .def_readwrite("prefetches", &MatmulChoices::prefetches)
      .def("__repr__", &MatmulChoices::to_string);
  py::class_<AttentionChoices>(module, "AttentionChoices")
      .def_readwrite("uses_tensor_cores", &AttentionChoices::uses_tensor_cores)
      .def_readwrite("queries", &AttentionChoices::queries)
      .def_readwrite("lanes", &AttentionChoices::lanes)
      .def_readwrite("keys_in_flight", &AttentionChoices::keys_in_flight)
      .def_readwrite("threads", &AttentionChoices::threads)
      .def_readwrite("blocks", &AttentionChoices::blocks)
      .def_readwrite("blocks_per_sm", &AttentionChoices::blocks_per_sm)
      .def_readwrite("prefetches", &AttentionChoices::prefetches);
  py::class_<Constraints>(module, "Constraints")
      .def(py::init())
      .def_readwrite("unroll", &Constraints::unroll)
      .def_readwrite("candidate", &Constraints::candidate)
      .def_readwrite("attention", &Constraints::attention)
      .def("fix", [](Constraints& self, const Choices& choices) { self.fixed = choices; })
      .def("fix", [](Constraints& self, const ProductChoices& choices) { self.fixed = choices; })
      .def("fix", [](Constraints& self, const MatmulChoices& choices) { self.fixed = choices; })
      .def("__bool__", [](const Constraints& self) {
        return self.unroll != 0 || self.fixed.index() != 0 || self.attention != AttentionChoices() ||
               !self.candidate.empty();
      });
  py::class_<Options>(module, "Options")
      .def(py::init(&Options::from_environment))
      .def(py::init<const Options&>())
      .def_readwrite("compile_params", &Options::compile_params)
      .def_readwrite("auto_schedule", &Options::auto_schedule)
      .def_readwrite("hardware_math", &Options::hardware_math)
      .def_readwrite("fma", &Options::fma)
      .def_readwrite("early_starts", &Options::early_starts)
      .def_readwrite("fuse_matmul", &Options::fuse_matmul)
      .def_readwrite("matmul_expr_eval", &Options::matmul_expr_eval)
      .def_readwrite("autotune", &Options::autotune)
      .def_readwrite("has_fixed_sizes", &Options::has_fixed_sizes)
      .def_readwrite("kernel_lineinfo", &Options::kernel_lineinfo)
      .def_readwrite("kernel_debug", &Options::kernel_debug)
      .def_readwrite("spare_inputs", &Options::spare_inputs)
      .def_readwrite("target", &Options::target)
      .def_readwrite("dump", &Options::dump)
      .def_readwrite("constraints", &Options::constraints);
  module.def("why_library_product",
             [](int64_t rows, int64_t features, int64_t depth, bool computes_weight, int device) {
               return why_library_product({rows, features, depth, computes_weight},
                                          device_at(std::max(device, Host::kCpu)).planned_target());
             });
  module.def("dump_names", &Dump::names);
  module.def("environment_lists", &environment_lists);
}

}  // namespace nvfuser::python

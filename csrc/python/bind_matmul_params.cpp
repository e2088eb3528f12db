// Upstream's MatmulParams and the classes of its fields, with the names of both its modules.

#include <pybind11/native_enum.h>

#include "python/bindings.h"
#include "upstream/matmul_translation.h"

namespace nvfuser::python {
namespace {

using namespace py::literals;
using Params = MatmulParams;

template <class Enum, size_t N>
void bind_enum(py::module_& module, const char* name, const std::array<const char*, N>& members) {
  py::native_enum<Enum> bound(module, name, "enum.Enum");
  for (size_t i = 0; i < N; ++i) bound.value(members[i], static_cast<Enum>(i));
  bound.finalize();
}

template <class Shaped>
py::class_<Shaped> with_sizes(py::class_<Shaped> bound) {
  return bound.def_readwrite("m", &Shaped::m)
      .def_readwrite("n", &Shaped::n)
      .def_readwrite("k", &Shaped::k)
      .def("__repr__", &Shaped::toString);
}

void bind_fields(py::module_& module) {
  with_sizes(py::class_<GemmTile>(module, "GemmTile")).def(py::init<int64_t, int64_t, int64_t>(), "m"_a, "n"_a, "k"_a);
  py::class_<MatMulTileOptions>(module, "MatMulTileOptions")
      .def(py::init<GemmTile, GemmTile>(), "cta_tile"_a, "warp_tile"_a)
      .def_readwrite("cta_tile", &MatMulTileOptions::cta_tile)
      .def_readwrite("warp_tile", &MatMulTileOptions::warp_tile);
  // Upstream packs a macro into an integer, and has a second class for its fields. One class serves for both here.
  module.attr("MmaMacroEncode") =
      with_sizes(py::class_<MmaMacro>(module, "MmaMacro"))
          .def(py::init<MmaMacroArch, int64_t, int64_t, int64_t>(), "arch"_a, "m"_a, "n"_a, "k"_a)
          .def_readwrite("arch", &MmaMacro::arch)
          .def("mma_macro", [](const MmaMacro& self) { return self; });
  using Ring = Params::CircularBufferOptions;
  py::class_<Ring>(module, "CircularBufferOptions")
      .def(py::init<bool, bool, int64_t, int64_t>(), "circular_buffer_smem_write"_a, "circular_buffer_smem_read"_a,
           "smem_circular_buffer_stage"_a, "smem_circular_buffer_prefetch_gap"_a = 1)
      .def_readwrite("circular_buffer_smem_write", &Ring::circular_buffer_smem_write)
      .def_readwrite("circular_buffer_smem_read", &Ring::circular_buffer_smem_read)
      .def_readwrite("smem_circular_buffer_stage", &Ring::smem_circular_buffer_stage)
      .def_readwrite("smem_circular_buffer_prefetch_gap", &Ring::smem_circular_buffer_prefetch_gap);
  using Vectors = Params::SupportedVectorization;
  py::class_<Vectors>(module, "SupportedVectorization")
      .def(py::init<int64_t, int64_t, int64_t>(), "a"_a, "b"_a, "epilogue"_a)
      .def_readwrite("a", &Vectors::a)
      .def_readwrite("b", &Vectors::b)
      .def_readwrite("epilogue", &Vectors::epilogue);
  using Cluster = Params::ClusterDims;
  py::class_<Cluster>(module, "ClusterDims")
      .def(py::init<int64_t, int64_t>(), "m"_a, "n"_a)
      .def_readwrite("m", &Cluster::m)
      .def_readwrite("n", &Cluster::n)
      .def_readwrite("x", &Cluster::m)
      .def_readwrite("y", &Cluster::n)
      .def_readwrite("z", &Cluster::z);
}

}  // namespace

void bind_matmul_params(py::module_& module) {
  bind_enum<MmaMacroArch>(module, "MmaMacroArch", kMmaArchNames);
  bind_enum<Params::CircularBufferingStrategy>(module, "MatmulCircularBufferingStrategy", kBufferingStrategyNames);
  bind_enum<Params::TilingStrategy>(module, "MatmulTilingStrategy", kTilingStrategyNames);
  bind_enum<Params::BufferingLoopLevel>(module, "MatmulBufferingLoopLevel", kLoopLevelNames);
  bind_enum<Params::TileRasterizationOrder>(module, "MatmulTileRasterizationOrder", kTileOrderNames);
  bind_fields(module);
  py::class_<Params, HeuristicParams>(module, "MatmulParams")
      .def(py::init<>())
      .def_readwrite("tile_sizes", &Params::tile_sizes)
      .def_readwrite("mma_macro", &Params::mma_macro)
      .def_readwrite("circular_buffer_options", &Params::circular_buffer_options)
      .def_readwrite("circular_buffering_strategy", &Params::circular_buffering_strategy)
      .def_readwrite("async_gmem_load_operands", &Params::async_gmem_load_operands)
      .def_readwrite("supported_vec_size", &Params::supported_vec_size)
      .def_readwrite("tiling_strategy", &Params::tiling_strategy)
      .def_readwrite("buffering_loop_level", &Params::buffering_loop_level)
      .def_readwrite("splitk_factor", &Params::splitk_factor)
      .def_readwrite("cta_order", &Params::cta_order)
      .def_readwrite("grid_traversal_factor", &Params::grid_traversal_factor)
      .def_property(
          "grid_swizzle_factor", [](const Params& self) { return self.grid_traversal_factor.first; },
          [](Params& self, int64_t rows) { self.grid_traversal_factor.first = rows; })
      .def_readwrite("cluster_dims", &Params::cluster_dims)
      .def_readwrite("use_smem_epilogue", &Params::use_smem_epilogue)
      .def_readwrite("promote_prologue_smem_reuse", &Params::promote_prologue_smem_reuse)
      .def_readwrite("use_ldst_matrix", &Params::use_ldst_matrix);
}

}  // namespace nvfuser::python

// These are the bindings for scheduling by hand.

#include <pybind11/native_enum.h>

#include <algorithm>
#include <array>

#include "ir/sharding.h"
#include "python/bindings.h"
#include "schedule/inlining.h"
#include "schedule/propagation.h"
#include "support/require.h"

namespace nvfuser::python {
namespace {

using namespace py::literals;
using Tensors = std::vector<TensorView*>;

/// They are in the order of ParallelType.
constexpr std::array kParallelTypes = {"serial", "unroll", "vectorize", "block_x",  "block_y", "block_z",
                                       "grid_x", "grid_y", "grid_z",    "unswitch", "mma",     "tma",
                                       "mesh_x", "mesh_y", "mesh_z",    "stream"};

/// `names` are in the order of the members.
template <class Enum>
void bind_enum(py::module_& module, const char* name, std::initializer_list<const char*> names) {
  py::native_enum<Enum> bound(module, name, "enum.Enum");
  for (uint8_t i = 0; const char* member : names) bound.value(member, static_cast<Enum>(i++));
  bound.finalize();
}

void bind_enums(py::module_& module) {
  py::enum_<ParallelType> parallel_type(module, "ParallelType");
  for (uint8_t i = 0; const char* name : kParallelTypes) parallel_type.value(name, static_cast<ParallelType>(i++));
  bind_enum<MemoryType>(module, "MemoryType", {"local", "shared", "global", "tensor", "symmetric"});
  bind_enum<LoadStoreOpType>(module, "LoadStoreOpType", {"set", "load_matrix", "cp_async", "tma"});
  bind_enum<CacheOp>(module, "CacheOp", {"unspecified", "all_levels", "streaming", "global"});
}

/// Only the order of a loop's trips could change, and no result depends on that.
TensorView* swizzle1d(TensorView& tensor, int64_t x, ParallelType type) {
  wrapAxis("swizzle1d", x, tensor.nDims());
  NVF_REQUIRE(ParallelType::DIDx <= type && type <= ParallelType::DIDz,
              "swizzle1d: expected mesh_x, mesh_y or mesh_z, but got ParallelType.{}",
              kParallelTypes.at(static_cast<size_t>(type)));
  return &tensor;
}

py::object owner_of(const Val& value) { return py::cast(value.fusion(), py::return_value_policy::reference); }

/// A tensor that has this axis as a loop, and the loop's position.
std::optional<std::pair<TensorView*, int64_t>> place_of(const IterDomain& axis) {
  for (Val* value : axis.fusion()->vals()) {
    auto* tensor = dynamic_cast<TensorView*>(value);
    if (!tensor) continue;
    const Domain& loops = tensor->getLoopDomain();
    if (const auto found = std::ranges::find(loops, &axis); found != loops.end())
      return std::pair(tensor, found - loops.begin());
  }
  return std::nullopt;
}

void bind_axes(NodeClass<IterDomain, Val> axis) {
  axis.def("get_parallel_type", &IterDomain::getParallelType)
      .def("_place", &place_of)
      .def("parallelize", &IterDomain::parallelize, "parallel_type"_a,
           "Bind this loop to threads, blocks or a dimension of the device mesh, or unroll or vectorize it, or "
           "make it an axis of a TMA copy's tile.");
}

void bind_transforms(NodeClass<TensorView, Val> tensor) {
  const auto split = [](bool is_inner) {
    return [is_inner](TensorView& self, int64_t axis, int64_t factor) { return self.split(axis, factor, is_inner); };
  };
  tensor.def("axis", &TensorView::axis, "index"_a, "One of its loops.")
      .def("get_loop_domain", &TensorView::getLoopDomain)
      .def("split", &TensorView::split, "axis"_a, "factor"_a, "inner_split"_a = true,
           "Make two loops of one; `factor` sizes the inner one, or without the flag the outer.")
      .def("inner_split", split(true), "axis"_a, "factor"_a)
      .def("outer_split", split(false), "axis"_a, "factor"_a)
      .def(
          "merge",
          [](TensorView& self, int64_t outer, std::optional<int64_t> inner) {
            return inner ? self.merge(outer, *inner) : self.merge(outer);
          },
          "axis_o"_a, "axis_i"_a = py::none(), "Make one loop of two; by default the second is the next one.")
      .def("reorder", &TensorView::reorder, "old2new"_a, "Move these loops; the others keep their order.")
      .def("rfactor", &TensorView::rFactor, "axes"_a, "Reduce these loops in a new producer, and return that.")
      .def(
          "swizzle", [](TensorView& self, int64_t x, int64_t y) { return self.swizzle(SwizzleType::XOR, x, y); }, "x"_a,
          "y"_a, "Visit loop y in the order of x XOR y.")
      .def("swizzle1d", &swizzle1d, "x"_a, "parallel_type"_a,
           "Start loop x at this rank's place along a dimension of the mesh, which on one GPU is 0.")
      .def(
          "set_device_mesh",
          [](TensorView& self, py::handle mesh) { owner_of(self).attr("_set_device_mesh")(&self, mesh); }, "mesh"_a,
          "Place it on these ranks: sharded where a loop is bound to the mesh, and otherwise replicated.");
}

void bind_storage(NodeClass<TensorView, Val> tensor) {
  tensor
      .def("cache_after", &TensorView::cacheAfter, "op_type"_a = LoadStoreOpType::Set,
           "cache_op"_a = CacheOp::Unspecified, "propagate_allocation_domain"_a = true, "cached_uses"_a = py::list(),
           "Return a copy for its consumers to read, or for those in `cached_uses`.")
      .def("cache_before", &TensorView::cacheBefore, "op_type"_a = LoadStoreOpType::Set,
           "Return a tensor that takes over its definition, and make this a copy of that.")
      .def("cache_fork", &TensorView::cacheFork, "Return a copy that takes its place among the outputs.")
      .def("get_memory_type", &TensorView::getMemoryType)
      .def("set_memory_type", &TensorView::setMemoryType, "memory_type"_a)
      .def("get_allocation_domain", &TensorView::getMaybeAllocationDomain)
      .def(
          "set_allocation_domain",
          [](TensorView& self, const Domain& axes, const std::variant<bool, Contiguity>& contiguity) {
            std::visit([&](const auto& flags) { self.setAllocationDomain(axes, flags); }, contiguity);
          },
          "new_allocation_domain"_a, "new_contiguity"_a, "Store it with these axes, outermost first.")
      .def("get_compute_at_position", &TensorView::getComputeAtPosition)
      .def("inline_at", &TensorView::inlineAt, "pos"_a, "best_effort"_a = false,
           "Share its first `pos` loops with its consumers; -1 is all of them.")
      .def("compute_at", &TensorView::computeAt, "consumer"_a, "position"_a,
           "Give it, and the tensors up to `consumer`, the first loops of `consumer`, and inline them there.")
      .def(
          "circular_buffer",
          [](TensorView& self, int64_t stages, int64_t distance) { self.circularBuffer(stages, distance); },
          "number_of_stages"_a, "prefetch_distance"_a = -1,
          "Give an inlined cache a ring of buffers, which the threads that read it fill some trips ahead.");
}

void bind_propagation(py::module_& module) {
  module.def(
      "transform_like",
      [](TensorView* reference, const Tensors& selected) { scheduler_utils::transformAllLike(reference, selected); },
      "reference_tv"_a, "selected_tensors"_a = py::list(),
      "Give these tensors, or by default all, the loops of `reference_tv`.");
  module.def("parallelize_like",
             py::overload_cast<TensorView*, int64_t, const Tensors&, const std::unordered_set<ParallelType>&, bool>(
                 &scheduler_utils::parallelizeAllLike),
             "reference_tv"_a, "pos"_a = -1, "selected_tensors"_a = py::list(), "selected_parallel_types"_a = py::set(),
             "propagate_padding"_a = true,
             "Bind the loops of these tensors, or by default all, as the first `pos` of `reference_tv` are bound.");
  module.def("bounded_transform_backward", &scheduler_utils::boundedTransformBackward, "from"_a, "pos"_a, "to"_a,
             "propagate_parallel_type"_a = false,
             "Give a tensor's producers, back to those in `to`, its first `pos` loops.");
  module.def(
      "inline_most", [](const Tensors& selected) { selected.empty() ? inlineMost() : inlineMost(selected); },
      "selected_tensors"_a = py::list(), "Inline these tensors, or all of the active fusion, as far as each can be.");
  module.def(
      "inline_at",
      [](TensorView* reference, int64_t pos, bool best_effort, const Tensors& selected) {
        if (selected.empty()) return inlineAllAt(reference, pos, best_effort);
        inlineSelectedAt({selected.begin(), selected.end()}, reference, pos, best_effort);
      },
      "reference_tv"_a, "pos"_a = -1, "best_effort"_a = false, "selected_tensors"_a = py::list(),
      "Inline these tensors, or by default all, in the first `pos` loops of `reference_tv`.");
  module.def(
      "warp_specialize",
      [](TensorView& tensor, int64_t stages, int64_t distance, ParallelType type,
         std::optional<std::pair<int64_t, int64_t>> registers) {
        tensor.circularBuffer(stages, distance, WarpSpecialized(type, std::move(registers)));
      },
      "tv"_a, "number_of_stages"_a, "prefetch_distance"_a, "parallel_type"_a, "num_registers"_a = py::none(),
      "Give an inlined TMA load a ring of buffers, which 128 more threads along `parallel_type` fill. "
      "`num_registers` is the count for each of those, and for each thread that computes.");
}

}  // namespace

void bind_schedule(py::module_& module) {
  bind_enums(module);
  NodeClass<Val, Statement>(module.attr("Val")).def("_fusion", &owner_of);
  bind_axes(module.attr("IterDomain"));
  bind_transforms(module.attr("TensorView"));
  bind_storage(module.attr("TensorView"));
  bind_propagation(module);
  module.def("is_sharded", &isSharded);
  module.def("has_stream_loops", [](const Fusion& fusion) {
    return std::ranges::any_of(fusion.tensors(), [](const TensorView* tensor) {
      return std::ranges::any_of(tensor->getLoopDomain(), isOnStreams);
    });
  });
}

}  // namespace nvfuser::python

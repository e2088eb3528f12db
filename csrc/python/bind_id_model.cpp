#include "python/bindings.h"
#include "schedule/id_model.h"

namespace nvfuser::python {

void bind_id_model(py::module_& module) {
  using namespace py::literals;
  constexpr auto kPartOfSelf = py::return_value_policy::reference_internal;

  py::enum_<IdMappingMode>(module, "IdMappingMode")
      .value("exact", IdMappingMode::EXACT)
      .value("almost_exact", IdMappingMode::ALMOSTEXACT)
      .value("broadcast", IdMappingMode::BROADCAST)
      .value("permissive", IdMappingMode::PERMISSIVE)
      .value("loop", IdMappingMode::LOOP);
  py::class_<DisjointSets<Val*>>(module, "DisjointValSets")
      .def("strict_are_mapped", &DisjointSets<Val*>::strictAreMapped, "entry0"_a, "entry1"_a,
           "Whether two axes are in one set. An axis that the graph does not hold is an error.");
  py::class_<ValGraph>(module, "ValGraph")
      .def("map_vals", &ValGraph::mapVals, "val0"_a, "val1"_a,
           "Joins the sets of two axes, and those of what equal transforms make of them.")
      .def("disjoint_val_sets", &ValGraph::disjointValSets, kPartOfSelf);
  py::class_<IdModel>(module, "IdModel", "Tells which axes of a fusion stand for one another.")
      .def(py::init<Fusion*, bool, bool, bool>(), "fusion"_a, "build_graphs"_a = false, "allow_self_mapping"_a = true,
           "validate"_a = false, py::keep_alive<1, 2>())
      .def("maybe_build_graph", &IdModel::maybeBuildGraph, "mode"_a, kPartOfSelf);
}

}  // namespace nvfuser::python

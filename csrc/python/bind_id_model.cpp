#include <array>

#include "python/bindings.h"
#include "schedule/id_model.h"
#include "support/require.h"

namespace nvfuser::python {
namespace {

std::string listed(const DisjointSets<Val*>& sets) {
  std::string text = "disjoint sets {\n";
  for (const std::vector<Val*>& set : sets.disjointSets()) {
    std::vector<std::string> axes;
    axes.reserve(set.size());
    for (const Val* axis : set) axes.push_back(fmt::format("{}: {}", axis->name(), axis->toString()));
    text += fmt::format("  {{ {} }}\n", fmt::join(axes, "; "));
  }
  return text + "}";
}

std::string listed_graphs(const IdModel& model) {
  constexpr std::array kNames = {"exact", "almost_exact", "broadcast", "permissive", "loop"};
  std::string text = "IdModel {\n";
  for (uint8_t i = 0; const char* name : kNames) {
    const auto mode = static_cast<IdMappingMode>(i++);
    if (model.hasIdGraph(mode)) text += fmt::format("{}: {}\n", name, listed(model.idGraph(mode).disjointValSets()));
  }
  return text + "}";
}

}  // namespace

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
      .def("__str__", &listed)
      .def("strict_are_mapped", &DisjointSets<Val*>::strictAreMapped, "entry0"_a, "entry1"_a,
           "Whether two axes are in one set. An axis that the graph does not hold is an error.");
  py::class_<ValGraph>(module, "ValGraph")
      .def("__str__", [](const ValGraph& self) { return "ValGraph: " + listed(self.disjointValSets()); })
      .def("map_vals", &ValGraph::mapVals, "val0"_a, "val1"_a,
           "Joins the sets of two axes, and those of what equal transforms make of them.")
      .def("disjoint_val_sets", &ValGraph::disjointValSets, kPartOfSelf);
  py::class_<IdModel>(module, "IdModel", "Tells which axes of a fusion stand for one another.")
      .def(py::init<Fusion*, bool, bool, bool>(), "fusion"_a, "build_graphs"_a = false, "allow_self_mapping"_a = true,
           "validate"_a = false, py::keep_alive<1, 2>())
      .def("__str__", &listed_graphs)
      .def("maybe_build_graph", &IdModel::maybeBuildGraph, "mode"_a, kPartOfSelf);
}

}  // namespace nvfuser::python

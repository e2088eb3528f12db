#include "compiler/product_routes.h"

#include "graph/generated_products.h"

namespace nvfuser {
namespace {

std::vector<std::vector<const LibraryOp*>> classes_of(const Graph& graph) {
  std::vector<std::vector<const LibraryOp*>> classes;
  std::map<std::pair<Shape, Shape>, size_t> numbers;
  for (const Node& node : graph.nodes) {
    if (!is_product_call(node)) continue;
    const auto [entry, is_new] =
        numbers.try_emplace({graph[node.operands[0]].shape, graph[node.operands[1]].shape}, classes.size());
    if (is_new) classes.emplace_back();
    classes[entry->second].push_back(node.as<attributes::Library>().op.get());
  }
  return classes;
}

}  // namespace

size_t count_product_classes(const Graph& graph) { return classes_of(graph).size(); }

ProductRoutes routes_of(const Graph& graph, const GraphChoices& choices) {
  ProductRoutes routes;
  for (const auto& [number, policy] : choices.product_policies) {
    for (const auto classes = classes_of(graph); const LibraryOp* call : classes.at(number)) routes[call] = policy;
  }
  return routes;
}

}  // namespace nvfuser

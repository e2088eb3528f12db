#include "schedule/tensor_graph.h"

#include <algorithm>

namespace nvfuser {

TensorGraph::TensorGraph(const Fusion& fusion, TensorView* extra) {
  std::vector<Val*> needed = fusion.outputs();
  for (const Fusion::Update& update : fusion.updates()) needed.push_back(update.value);
  if (needed.empty()) needed = fusion.vals();
  if (extra) needed.push_back(extra);
  for (const Expr* expr : exprsBetween({}, needed)) {
    for (Val* input : expr->inputs()) add(input);
    for (Val* output : expr->outputs()) add(output);
  }
  for (Val* val : needed) add(val);
}

void TensorGraph::add(Val* val) {
  auto* tensor = dynamic_cast<TensorView*>(val);
  if (!tensor || !edges_.try_emplace(tensor).second) return;
  tensors_.push_back(tensor);
  if (!tensor->definition()) return;
  for (Val* input : tensor->definition()->inputs()) {
    auto* producer = dynamic_cast<TensorView*>(input);
    if (!producer || std::ranges::count(producers(tensor), producer) != 0) continue;
    edges_[tensor].producers.push_back(producer);
    edges_[producer].consumers.push_back(tensor);
  }
}

}  // namespace nvfuser

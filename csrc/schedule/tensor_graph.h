#pragma once

#include "ir/fusion.h"

namespace nvfuser {

/// The tensors that a fusion's results need, and which of them read the elements of which.
class TensorGraph {
 public:
  /// It holds `extra` too. A fusion that has no results yet needs every tensor.
  explicit TensorGraph(const Fusion& fusion, TensorView* extra = nullptr);

  /// Producers come first.
  const std::vector<TensorView*>& tensors() const { return tensors_; }
  const std::vector<TensorView*>& producers(const TensorView* tensor) const { return edges_.at(tensor).producers; }
  const std::vector<TensorView*>& consumers(const TensorView* tensor) const { return edges_.at(tensor).consumers; }

 private:
  struct Edges {
    std::vector<TensorView*> producers;
    std::vector<TensorView*> consumers;
  };

  void add(Val* val);

  std::vector<TensorView*> tensors_;
  std::unordered_map<const TensorView*, Edges> edges_;
};

}  // namespace nvfuser

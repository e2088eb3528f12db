#pragma once

#include "lower/tile.h"

namespace nvfuser::kir {

/// A tile's part of a tensor, on its way between memory and the threads that own its elements. See plan/runs.h.
class Run {
 public:
  Run(Builder& builder, Tile& tile, const Graph& graph, NodeId tensor, bool is_output);

  /// A load is these three steps. Each is taken for all the runs before the next, so that they wait together.
  void request();
  void share();
  /// Returns the fragment of the thread's own elements.
  BufferId deal();

  /// A write puts each element here, and then stores the whole run.
  void put(const Point& point, Value value);
  void store();

 private:
  void copy(bool is_global, bool to_registers);

  Builder& builder_;
  Tile& tile_;
  DataType dtype_;
  int64_t width_;
  BufferId tensor_;
  BufferId shared_;
  BufferId vectors_ = -1;
  /// The offset of the tensor's last element from the start of the run.
  Index last_;
};

}  // namespace nvfuser::kir

#pragma once

#include "lower/sweeps.h"

namespace nvfuser::kir {

/// Carries out a plan's pipeline stages. Each thread copies, and later reads, only its own share of a tile, so there
/// are no barriers.
class Stager {
 public:
  Stager(Builder& builder, Tile& tile);

  /// Asks for the first tiles of a pass that finds nothing in shared memory.
  void start(const Iteration& iteration);
  /// At the top of an iteration, it asks for a later tile, waits for this one, and gives its operands to the sweeper.
  void take(const Iteration& iteration, bool is_first_pass, Sweeper& sweeper);

 private:
  /// Which of the tiles in shared memory holds the one at this position.
  Index stage_of(const Index& position);
  Index place(const Index& stage, const Point& point) const;
  void request(const Iteration& iteration, const Index& ahead);
  void request_ahead(const Iteration& iteration, const Index& distance);

  Builder& builder_;
  const Workload& work_;
  Tile& tile_;
  const Plan& plan_;
  BufferId queue_;
  std::map<ValueId, BufferId> stages_;
};

}  // namespace nvfuser::kir

#include <map>
#include <utility>

#include "kernel/passes.h"

namespace nvfuser::kir {
namespace {

class BarrierPlacer {
 public:
  explicit BarrierPlacer(const std::vector<Buffer>& buffers) : buffers_(buffers) {}

  Block rewrite(Block block) {
    Block result;
    for (Statement& statement : block) {
      if (const Barrier* barrier = statement.as<Barrier>()) {
        pass(barrier->reach);
      } else if (Loop* loop = statement.as<Loop>(); loop && loop->kind == LoopKind::Serial) {
        const auto if_skipped = pending_;
        // The second time round finds what one trip needs of the trip before.
        loop->body = rewrite(rewrite(std::move(loop->body)));
        for (const auto& [buffer, is_write] : if_skipped) pending_[buffer] |= is_write;
      } else {
        protect(statement, result);
      }
      result.push_back(std::move(statement));
    }
    return result;
  }

 private:
  void pass(Space reach) {
    std::erase_if(pending_, [&](const auto& entry) { return buffers_[entry.first].space <= reach; });
  }

  void protect(const Statement& statement, Block& before) {
    std::map<BufferId, bool> uses;
    for_each_access(statement, [&](BufferId buffer, bool is_write) {
      if (buffers_[buffer].space >= Space::Block) uses[buffer] |= is_write;
    });
    Space reach = Space::Local;
    for (const auto& [buffer, is_write] : uses) {
      const auto earlier = pending_.find(buffer);
      if (earlier != pending_.end() && (is_write || earlier->second)) reach = std::max(reach, buffers_[buffer].space);
      // A block's shared memory exists only once that block has started.
      if (buffers_[buffer].space == Space::Cluster && !std::exchange(has_met_cluster_, true)) {
        before.push_back({Evaluate{call("cluster_wait()", DataType::Null, {})}});
      }
    }
    if (reach != Space::Local) {
      before.push_back({Barrier{reach}});
      pass(reach);
    }
    for (const auto& [buffer, is_write] : uses) pending_[buffer] |= is_write;
  }

  const std::vector<Buffer>& buffers_;
  /// The buffers used since the last barrier that covers them, and whether they were written.
  std::map<BufferId, bool> pending_;
  bool has_met_cluster_ = false;
};

}  // namespace

Kernel place_barriers(Kernel kernel) {
  kernel.body = BarrierPlacer(kernel.buffers).rewrite(std::move(kernel.body));
  if (kernel.launch.cluster > 1) {
    kernel.body.insert(kernel.body.begin(), {Evaluate{call("cluster_announce_start()", DataType::Null, {})}});
  }
  return kernel;
}

}  // namespace nvfuser::kir

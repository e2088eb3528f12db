#include <algorithm>
#include <map>

#include "kernel/passes.h"

namespace nvfuser::kir {
namespace {

class BarrierPlacer {
 public:
  explicit BarrierPlacer(const std::vector<Buffer>& buffers, Barrier barrier = {})
      : buffers_(buffers), barrier_(barrier) {}

  Block rewrite(Block block) {
    Block result;
    result.reserve(block.size());
    for (Statement& statement : block) {
      if (statement.as<Barrier>()) {
        pending_.clear();
      } else if (If* branch = statement.as<If>(); branch && chooses_launch(*branch)) {
        // A whole launch takes the branch, and returns in it if its threads exchange data there, so what follows needs
        // nothing of it.
        const auto before = pending_;
        branch->body = rewrite(std::move(branch->body));
        pending_ = before;
      } else if (branch && branch->barrier_threads != 0) {
        protect(statement, result);
        branch->body = BarrierPlacer(buffers_, {branch->barrier_threads}).rewrite(std::move(branch->body));
      } else if (Loop* loop = statement.as<Loop>(); loop && exchanges_within(statement)) {
        const auto if_skipped = pending_;
        // The second rewrite finds what one iteration needs of the one before.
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
  static bool chooses_launch(const If& branch) { return branch.condition.mentions(kLaunchSymbol); }

  bool is_shared_by_block(BufferId id) const { return buffers_[id].sync_scope() == Space::Block; }

  /// Otherwise the iterations of a loop need nothing of each other, and one barrier ahead of it serves them all.
  bool exchanges_within(const Statement& loop) const {
    std::map<BufferId, bool> first_uses;
    bool exchanges = false;
    for_each_access(loop, [&](BufferId buffer, bool is_write) {
      if (is_shared_by_block(buffer)) exchanges |= first_uses.emplace(buffer, is_write).first->second != is_write;
    });
    return exchanges;
  }

  void protect(const Statement& statement, Block& before) {
    std::map<BufferId, bool> uses;
    for_each_access(statement, [&](BufferId buffer, bool is_write) {
      if (is_shared_by_block(buffer)) uses[buffer] |= is_write;
    });
    bool must_wait = false;
    for (const auto& [buffer, is_write] : uses) {
      const auto earlier = pending_.find(buffer);
      must_wait |= earlier != pending_.end() && (earlier->second || (is_write && !buffers_[buffer].is_alternating));
    }
    if (must_wait) {
      before.push_back({barrier_});
      pending_.clear();
    }
    for (const auto& [buffer, is_write] : uses) pending_[buffer] |= is_write;
  }

  const std::vector<Buffer>& buffers_;
  Barrier barrier_;
  /// The buffers used since the last barrier, and whether they were written.
  std::map<BufferId, bool> pending_;
};

}  // namespace

Kernel place_barriers(Kernel kernel) {
  kernel.body = BarrierPlacer(kernel.buffers).rewrite(std::move(kernel.body));
  // A block's shared memory can be written only once that block has started and initialised its mbarriers.
  const auto first_exchange = std::ranges::find_if(kernel.body, [&](const Statement& statement) {
    bool reaches_peers = false;
    for_each_access(statement,
                    [&](BufferId buffer, bool) { reaches_peers |= kernel.buffers[buffer].space == Space::Cluster; });
    return reaches_peers;
  });
  if (first_exchange != kernel.body.end()) {
    kernel.body.insert(first_exchange, {ClusterWait{}});
    kernel.body.insert(kernel.body.begin(), {ClusterArrive{}});
  }
  for (BufferId id = 0; id < std::ssize(kernel.buffers); ++id) {
    if (kernel.buffers[id].space == Space::Cluster) kernel.body.insert(kernel.body.begin(), {MbarrierInit{id}});
  }
  return kernel;
}

}  // namespace nvfuser::kir

#pragma once

#include "ir/nodes.h"

namespace nvfuser {

/// The part of a fusion that one kernel or one library call computes.
class SegmentedGroup {
 public:
  SegmentedGroup(int64_t id, std::vector<Val*> inputs, std::vector<Val*> outputs, std::vector<Expr*> exprs)
      : id_(id), inputs_(std::move(inputs)), outputs_(std::move(outputs)), exprs_(std::move(exprs)) {}

  int64_t groupId() const { return id_; }
  /// Inputs of the fusion, and outputs of earlier groups.
  const std::vector<Val*>& inputs() const { return inputs_; }
  const std::vector<Val*>& outputs() const { return outputs_; }
  /// Producers come first. A cheap expression may be in several groups, each of which computes it.
  const std::vector<Expr*>& exprs() const { return exprs_; }

 private:
  int64_t id_;
  std::vector<Val*> inputs_;
  std::vector<Val*> outputs_;
  std::vector<Expr*> exprs_;
};

/// A copy of a fusion, cut where the planner cuts it for some arguments.
class SegmentedFusion {
 public:
  SegmentedFusion(std::shared_ptr<Fusion> fusion, std::vector<SegmentedGroup> groups)
      : fusion_(std::move(fusion)), owned_groups_(std::move(groups)) {
    for (SegmentedGroup& group : owned_groups_) groups_.push_back(&group);
  }
  SegmentedFusion(const SegmentedFusion&) = delete;
  SegmentedFusion& operator=(const SegmentedFusion&) = delete;

  /// The copy, which owns the nodes of the groups.
  Fusion* completeFusion() const { return fusion_.get(); }
  /// They are in an order in which they can run.
  const std::vector<SegmentedGroup*>& groups() const { return groups_; }
  bool isSegmented() const { return groups_.size() > 1; }
  std::string toString() const;

 private:
  std::shared_ptr<Fusion> fusion_;
  std::vector<SegmentedGroup> owned_groups_;
  std::vector<SegmentedGroup*> groups_;
};

}  // namespace nvfuser

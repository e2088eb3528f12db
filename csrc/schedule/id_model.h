#pragma once

#include <map>

#include "ir/fusion.h"

namespace nvfuser {

enum class IdMappingMode : uint8_t {
  /// Axes that count together: those that an op carries over unstretched, and those of registerExactMapping.
  EXACT,
  /// EXACT, and an axis with what a split by 1 or a merge with an axis of size 1 makes of it.
  ALMOSTEXACT,
  /// EXACT, and a broadcast axis with those along which it is stretched.
  BROADCAST,
  /// BROADCAST, and an axis with its merge with one that the neighbouring tensor lacks.
  PERMISSIVE,
  /// Loop axes that inlining has made one loop.
  LOOP,
};

/// The axes of a fusion, in sets. Except among loops, equal transforms, reshapes, slices or pads of mapped axes
/// give mapped axes.
class ValGraph {
 public:
  /// Joins the sets of two axes, and those of what is made of them.
  void mapVals(Val* val0, Val* val1);
  const DisjointSets<Val*>& disjointValSets() const { return sets_; }

 private:
  friend class IdModel;

  /// A transform, or the part of a slice, a pad or a reshape of run-time sizes that changes axes.
  struct Step {
    OpKind kind;
    std::vector<int64_t> settings;
    std::vector<Val*> inputs;
    std::vector<Val*> outputs;
  };

  /// Adds the steps from a root domain to the logical one that are no transforms.
  void addResizes(const TensorView& result);
  void followSteps();

  DisjointSets<Val*> sets_;
  std::vector<Step> steps_;
};

/// Tells which axes of a fusion's inputs and live tensors stand for one another. The fusion must outlive it, and a
/// graph does not follow later changes to the fusion.
class IdModel {
 public:
  /// The last two are checks of the EXACT graph, made as it is built: that no two axes of one domain of a tensor are
  /// mapped, and that no two of different known sizes are.
  explicit IdModel(Fusion* fusion, bool build_graphs = false, bool allow_self_mapping = true, bool validate = false);

  /// A graph that extends EXACT starts from it as it is then, with what mapVals has added.
  ValGraph& maybeBuildGraph(IdMappingMode mode);
  bool hasIdGraph(IdMappingMode mode) const { return graphs_.count(mode) != 0; }
  /// Refuses a graph that has not been built.
  const ValGraph& idGraph(IdMappingMode mode) const;

 private:
  ValGraph build(IdMappingMode mode);

  const Fusion* fusion_;
  bool allow_self_mapping_;
  bool validate_;
  std::map<IdMappingMode, ValGraph> graphs_;
};

}  // namespace nvfuser

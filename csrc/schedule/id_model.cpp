#include "schedule/id_model.h"

#include <algorithm>

#include "schedule/axis_pairs.h"
#include "schedule/tensor_graph.h"
#include "support/require.h"

namespace nvfuser {
namespace {

using Sets = DisjointSets<Val*>;
using Edge = std::pair<TensorView*, TensorView*>;

std::vector<Edge> edges_of(const TensorGraph& graph) {
  std::vector<Edge> edges;
  for (TensorView* consumer : graph.tensors()) {
    for (TensorView* producer : graph.producers(consumer)) edges.emplace_back(producer, consumer);
  }
  return edges;
}

std::vector<const Domain*> domains_of(const TensorView& tensor) {
  return {&tensor.getMaybeRootDomain(), &tensor.getLogicalDomain(), &tensor.getLoopDomain(),
          &tensor.getMaybeAllocationDomain()};
}

/// Gives each axis a set, and returns the transforms between them.
std::vector<const Expr*> add_axes(const std::vector<TensorView*>& tensors, Sets& sets) {
  std::vector<const Expr*> transforms;
  for (const TensorView* tensor : tensors) {
    for (IterDomain* id : tensor->getMaybeRootDomain()) sets.initializeSet(id);
    for (const Domain* domain : domains_of(*tensor)) {
      for (const Expr* transform : transformsBetween(tensor->getMaybeRootDomain(), *domain)) {
        if (!sets.mappingExists(transform->output(0))) transforms.push_back(transform);
        for (Val* made : transform->outputs()) sets.initializeSet(made);
      }
      for (IterDomain* id : *domain) sets.initializeSet(id);
    }
  }
  return transforms;
}

bool is_unit(const Val* axis) { return axis->as<IterDomain>()->extent()->constantInt() == 1; }

bool may_be_stretched(const IterDomain* producer, const IterDomain* consumer) {
  if (producer->isBroadcast()) return !consumer->isBroadcast() || producer->isExpanded() != consumer->isExpanded();
  return producer->getIterType() == IterType::Symbolic && producer->extent() != consumer->extent();
}

void map_exact_axes(const TensorView& producer, const TensorView& consumer, Sets& sets) {
  for (const auto& [from, to] : pair_with_root(producer, consumer)) sets.mapEntries(from, to);
  for (const auto& [from, to] : pair_logical_axes(producer, consumer).same) {
    if (!may_be_stretched(from, to)) sets.mapEntries(from, to);
  }
  // A schedule cannot share these ops' loops, but the result has the axes of the first operand.
  const Expr& expr = *consumer.definition();
  if ((expr.kind() != OpKind::Scan && expr.kind() != OpKind::Scatter) || expr.input(0) != &producer) return;
  for (size_t axis = 0; IterDomain* id : producer.dims()) {
    IterDomain* own = consumer.getLogicalDomain()[axis++];
    if (!may_be_stretched(id, own)) sets.mapEntries(id, own);
  }
}

/// A split or a merge of which one side has size 1 leaves the other side as the whole.
void map_if_trivial(OpKind kind, const std::vector<Val*>& inputs, const std::vector<Val*>& outputs, Sets& sets) {
  if (kind != OpKind::Split && kind != OpKind::Merge) return;
  const auto& [whole, sides] = kind == OpKind::Split ? std::pair(inputs[0], outputs) : std::pair(outputs[0], inputs);
  if (is_unit(sides[1])) {
    sets.mapEntries(whole, sides[0]);
  } else if (is_unit(sides[0])) {
    sets.mapEntries(whole, sides[1]);
  }
}

void map_inlined_loops(const TensorView& producer, const TensorView& consumer, Sets& sets) {
  const std::vector<int64_t> positions = common_loops(producer, consumer);
  for (int64_t loop = 0; loop < std::min(producer.getComputeAtPosition(), std::ssize(positions)); ++loop) {
    sets.mapEntries(producer.axis(loop), consumer.axis(positions[loop]));
  }
}

void require_no_self_mapping(const TensorView& tensor, const Sets& sets) {
  for (const Domain* domain : domains_of(tensor)) {
    for (size_t second = 0; second < domain->size(); ++second) {
      for (size_t first = 0; first < second; ++first) {
        NVF_REQUIRE(!sets.strictAreMapped((*domain)[first], (*domain)[second]),
                    "IdModel: axes {} and {} of {} are mapped to each other, and allow_self_mapping is false", first,
                    second, tensor.toString());
      }
    }
  }
}

void require_one_size(const std::vector<Val*>& set) {
  const auto size_of = [](const Val* axis) { return axis->as<IterDomain>()->extent()->constantInt(); };
  const auto sized = std::ranges::find_if(set, [&](const Val* axis) { return size_of(axis).has_value(); });
  for (const Val* axis : set) {
    NVF_REQUIRE(!size_of(axis) || size_of(axis) == size_of(*sized),
                "IdModel: {} and {} are mapped exactly, but differ in size", (*sized)->toString(), axis->toString());
  }
}

}  // namespace

void ValGraph::mapVals(Val* val0, Val* val1) {
  for (Val* val : {val0, val1}) {
    NVF_REQUIRE(sets_.mappingExists(val),
                "mapVals: expected an axis of the fusion's inputs or live tensors, but got {}",
                val ? val->toString() : "none");
  }
  if (sets_.mapEntries(val0, val1)) followSteps();
}

void ValGraph::addResizes(const TensorView& result) {
  const Expr& expr = *result.definition();
  const Domain& root = result.getRootDomain();
  const Domain& logical = result.getLogicalDomain();
  const auto add = [&](const Domain& from, const Domain& to, const std::vector<Val*>& sizes) {
    Step step{expr.kind(), expr.attributes(), {from.begin(), from.end()}, {to.begin(), to.end()}};
    // Two sizes are equal if they are the same number or the same scalar.
    for (const Val* size : sizes)
      step.settings.insert(step.settings.end(), {size->isConst(), size->constantInt().value_or(size->name())});
    steps_.push_back(std::move(step));
  };
  if (expr.kind() == OpKind::Reshape) {
    if (derivesFrom(root, logical)) return;
    Domain from = root;
    Domain to;
    std::vector<Val*> sizes;
    for (size_t axis = 0; axis < logical.size(); ++axis) {
      if (std::erase(from, logical[axis]) != 0) continue;
      to.push_back(logical[axis]);
      sizes.push_back(expr.input(1 + axis));
    }
    if (!from.empty()) add(from, to, sizes);
    return;
  }
  for (size_t axis = 0, rank = root.size(); expr.kind() != OpKind::Permute && axis < rank; ++axis) {
    const size_t widths = 2 * (rank - axis);
    if (root[axis] == logical[axis]) continue;
    if (expr.kind() == OpKind::Slice) {
      add({root[axis]}, {logical[axis]},
          {expr.input(1 + axis), expr.input(1 + rank + axis), expr.input(1 + 2 * rank + axis)});
    } else if (widths < expr.inputs().size()) {
      add({root[axis]}, {logical[axis]}, {expr.input(widths), expr.input(widths + 1)});
    }
  }
}

void ValGraph::followSteps() {
  for (bool has_joined = true; std::exchange(has_joined, false);) {
    std::map<std::tuple<OpKind, std::vector<int64_t>, std::vector<Val*>>, const Step*> first_alike;
    for (const Step& step : steps_) {
      std::vector<Val*> leaders = step.inputs;
      for (Val*& input : leaders) input = sets_.getDisjointSetOf(input).front();
      const Step* first = first_alike.try_emplace({step.kind, step.settings, leaders}, &step).first->second;
      for (size_t i = 0; i < step.outputs.size(); ++i)
        has_joined |= sets_.mapEntries(first->outputs[i], step.outputs[i]);
    }
  }
}

IdModel::IdModel(Fusion* fusion, bool build_graphs, bool allow_self_mapping, bool validate)
    : fusion_(fusion), allow_self_mapping_(allow_self_mapping), validate_(validate) {
  NVF_REQUIRE(fusion, "IdModel: expected a fusion, but got none");
  if (!build_graphs) return;
  using enum IdMappingMode;
  for (const IdMappingMode mode : {EXACT, ALMOSTEXACT, BROADCAST, PERMISSIVE, LOOP}) maybeBuildGraph(mode);
}

ValGraph& IdModel::maybeBuildGraph(IdMappingMode mode) {
  if (!graphs_.contains(mode)) graphs_.emplace(mode, build(mode));
  return graphs_.at(mode);
}

const ValGraph& IdModel::idGraph(IdMappingMode mode) const {
  NVF_REQUIRE(graphs_.contains(mode), "idGraph: that graph has not been built; call maybeBuildGraph");
  return graphs_.at(mode);
}

ValGraph IdModel::build(IdMappingMode mode) {
  using enum IdMappingMode;
  const TensorGraph live(*fusion_);
  std::vector<TensorView*> tensors = fusion_->allTvs();
  std::ranges::copy(live.tensors(), std::back_inserter(tensors));

  ValGraph graph = mode == EXACT || mode == LOOP ? ValGraph() : maybeBuildGraph(EXACT);
  Sets& sets = graph.sets_;
  for (const Expr* transform : add_axes(tensors, sets)) {
    if (mode == LOOP) break;
    graph.steps_.push_back({transform->kind(), transform->attributes(), transform->inputs(), transform->outputs()});
  }
  for (const auto& [producer, consumer] : edges_of(live)) {
    if (mode == EXACT) {
      map_exact_axes(*producer, *consumer, sets);
      if (!pair_with_root(*producer, *consumer).empty()) graph.addResizes(*consumer);
    } else if (mode == BROADCAST || mode == PERMISSIVE) {
      const auto pair_axes = mode == BROADCAST ? pair_logical_axes : pair_loop_axes;
      for (const auto& [from, to] : pair_axes(*producer, *consumer).same) sets.mapEntries(from, to);
    } else if (mode == LOOP) {
      map_inlined_loops(*producer, *consumer, sets);
    }
  }
  if (mode == ALMOSTEXACT) {
    for (const ValGraph::Step& step : graph.steps_) map_if_trivial(step.kind, step.inputs, step.outputs, sets);
  } else if (mode == EXACT) {
    for (const Domain& declared : fusion_->registeredExactMappings().disjointSets()) {
      for (IterDomain* id : declared) sets.mapEntries(declared[0], id);
    }
  }
  graph.followSteps();

  if (mode == EXACT && validate_) std::ranges::for_each(sets.disjointSets(), require_one_size);
  if (mode == EXACT && !allow_self_mapping_) {
    for (const TensorView* tensor : tensors) require_no_self_mapping(*tensor, sets);
  }
  return graph;
}

}  // namespace nvfuser

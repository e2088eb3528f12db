#include "schedule/propagation.h"

#include <algorithm>

#include "schedule/axis_pairs.h"
#include "schedule/loop_labels.h"
#include "schedule/reshapes.h"
#include "support/require.h"

namespace nvfuser {
namespace {

/// Makes a tensor's loop domain afresh from its logical one, keeping whichever of its own transforms still fit.
class Replay {
 public:
  Replay(const TensorView& from, TensorView& to)
      : from_(from),
        to_(to),
        is_forward_(feeds(&from, &to)),
        existing_(transformsBetween(to.getMaybeRootDomain(), to.getLoopDomain())),
        leaves_(to.getLogicalDomain()) {
    const AxisPairs pairs = is_forward_ ? pair_logical_axes(from, to) : pair_logical_axes(to, from);
    for (const auto& [producer, consumer] : pairs.same)
      counterparts_[is_forward_ ? producer : consumer] = is_forward_ ? consumer : producer;
    unshared_ = pairs.unshared;
  }

  /// Returns how many loops stand for the first `position` of the model.
  int64_t run(int64_t position) && {
    const Domain model(from_.getLoopDomain().begin(), from_.getLoopDomain().begin() + position);
    const std::vector<Expr*> steps =
        transformsBetween(is_forward_ ? from_.getLogicalDomain() : from_.getMaybeRootDomain(), model);
    const auto sides = is_forward_ ? ReshapeSide::of(from_, to_) : ReshapeSide::of(to_, from_);
    if (sides && !(is_forward_ ? has_root_transforms(model, steps) : derivesFrom(from_.getRootDomain(), from_.dims())))
      bridge(is_forward_ ? sides->first : sides->second, is_forward_ ? sides->second : sides->first, steps);
    for (const Expr* step : steps) repeat(*step);
    Domain loop;
    for (const IterDomain* id : model) {
      if (counterparts_.contains(id) && std::erase(leaves_, counterparts_.at(id)) != 0)
        loop.push_back(counterparts_.at(id));
    }
    const int64_t followed = std::ssize(loop);
    for (const Expr* step : existing_) advance(as_axes(step->inputs()), as_axes(step->outputs()));
    const Domain& before = to_.getLoopDomain();
    std::ranges::stable_sort(leaves_, {}, [&](const IterDomain* id) { return std::ranges::find(before, id); });
    loop.insert(loop.end(), leaves_.begin(), leaves_.end());
    to_.setLoopDomain(loop);
    return followed;
  }

 private:
  bool are_leaves(const Domain& axes) const {
    return std::ranges::all_of(axes, [&](const IterDomain* id) { return std::ranges::count(leaves_, id) != 0; });
  }

  void advance(const Domain& inputs, const Domain& outputs) {
    if (!are_leaves(inputs)) return;
    leaves_.insert(std::ranges::find(leaves_, inputs[0]), outputs.begin(), outputs.end());
    for (IterDomain* input : inputs) std::erase(leaves_, input);
  }

  Domain apply(const Expr& step, const Domain& inputs) {
    Domain made = transformed(step, inputs);
    if (!made.empty()) advance(inputs, made);
    return made;
  }

  /// Whether the operand of a reshape gets to the loops `model` by that one's own transforms, as far as it needs any.
  bool has_root_transforms(const Domain& model, const std::vector<Expr*>& steps) const {
    std::unordered_map<const Val*, Val*> on_the_way;
    const auto note = [&](const Val* own, Val* other) {
      if (std::ranges::count(to_.getLogicalDomain(), other) == 0) on_the_way[own] = other;
    };
    const auto is_on_the_way = [&](const Val* id) { return on_the_way.contains(id); };
    for (const auto& [own, root] : pair_with_root(from_, to_)) note(own, root);
    for (const Expr* step : steps) {
      if (std::ranges::none_of(step->inputs(), is_on_the_way)) continue;
      std::vector<Val*> inputs;
      for (const Val* id : step->inputs()) inputs.push_back(is_on_the_way(id) ? on_the_way.at(id) : nullptr);
      const Expr* same = existing_like(*step, inputs);
      if (!same) return false;
      for (size_t i = 0; i < step->outputs().size(); ++i) note(step->output(i), same->output(i));
    }
    return std::ranges::none_of(model, is_on_the_way);
  }

  const Expr* existing_like(const Expr& step, const std::vector<Val*>& inputs) const {
    const auto found = std::ranges::find_if(
        existing_, [&](const Expr* own) { return are_alike(*own, step) && own->inputs() == inputs; });
    return found == existing_.end() ? nullptr : *found;
  }

  /// Flattens what a reshape changed, and unless the model does so too, cuts that into the model's axes.
  void bridge(const ReshapeSide& model, const ReshapeSide& own, const std::vector<Expr*>& steps) {
    const auto flats = model.flattenings(steps);
    const Domain changed = model.axes(model.changed());
    if (flats.empty() && std::ranges::count_if(changed, [](const IterDomain* id) {
                           return id->extent()->constantInt().value_or(0) == 0;
                         }) > 1)
      return;
    // Each takes in the one before it, so the last is the shortest run.
    const ReshapeSide::Run run = flats.empty() ? own.changed() : flats.rbegin()->first;
    IterDomain* flat = nullptr;
    for (IterDomain* id : own.axes(run)) flat = flat ? apply(Expr(OpKind::Merge, "merge", {}, {}), {flat, id})[0] : id;
    if (!flats.empty()) {
      for (const IterDomain* id : changed) counterparts_.erase(id);
      counterparts_[flats.at(run)] = flat;
      return;
    }
    const auto split = [&](const Expr& like, IterDomain* id) { return apply(like, {id}); };
    for (size_t i = 0; IterDomain* piece : model.cut(flat, split)) counterparts_[changed[i++]] = piece;
  }

  void repeat(const Expr& step) {
    Domain inputs;
    for (const IterDomain* id : as_axes(step.inputs())) {
      if (unshared_.contains(id)) continue;
      if (!counterparts_.contains(id)) return;
      inputs.push_back(counterparts_.at(id));
    }
    const Domain outputs = as_axes(step.outputs());
    if (inputs.empty()) unshared_.insert(outputs.begin(), outputs.end());
    if (inputs.size() == 1 && step.kind() == OpKind::Merge) counterparts_[outputs[0]] = inputs[0];
    if (inputs.size() < step.inputs().size()) return;
    for (size_t i = 0; IterDomain* made : apply(step, inputs)) counterparts_[outputs[i++]] = made;
  }

  /// Returns nothing if this tensor cannot have the transform.
  Domain transformed(const Expr& step, const Domain& inputs) const {
    if (const Expr* own = existing_like(step, {inputs.begin(), inputs.end()})) return as_axes(own->outputs());
    const auto reduced = std::ranges::count_if(inputs, &IterDomain::isReduction);
    const bool is_legal = reduced == 0 || (reduced == std::ssize(inputs) && step.kind() != OpKind::Swizzle);
    return is_legal && are_leaves(inputs) ? repeatTransform(step, inputs) : Domain();
  }

  const TensorView& from_;
  TensorView& to_;
  bool is_forward_;
  std::vector<Expr*> existing_;
  Domain leaves_;
  std::unordered_map<const IterDomain*, IterDomain*> counterparts_;
  std::unordered_set<const IterDomain*> unshared_;
};

void require_alongside(std::string_view op, const TensorView* reference, const std::vector<TensorView*>& tensors) {
  for (const TensorView* tensor : tensors) reference->fusion()->requireOwned(op, tensor);
}

}  // namespace

TransformPropagator::TransformPropagator(TensorView* reference, int64_t pos)
    : positions_{{reference, wrap_position("TransformPropagator", reference, pos)}} {}

void TransformPropagator::propagate(TensorView* from, TensorView* to) {
  NVF_REQUIRE(positions_.contains(from), "TransformPropagator: a traversal must start from the propagator's reference");
  from->fusion()->requireOwned("TransformPropagator", to);
  NVF_REQUIRE(feeds(from, to) || feeds(to, from), "TransformPropagator: neither of {} and {} reads the other",
              from->toString(), to->toString());
  positions_[to] = Replay(*from, *to).run(std::min(positions_.at(from), from->nDims()));
}

MaxLogicalDomainInfoSpanningTree::MaxLogicalDomainInfoSpanningTree(TensorView* reference, const SetSelector* selector) {
  NVF_REQUIRE(reference, "MaxLogicalDomainInfoSpanningTree: expected a tensor, but got none");
  reference->fusion()->requireOwned("MaxLogicalDomainInfoSpanningTree", reference);
  edges_ = spanning_tree(TensorGraph(*reference->fusion(), reference), reference,
                         [&](TensorView* tensor) { return !selector || selector->allows(tensor); });
}

void MaxLogicalDomainInfoSpanningTree::traverse(TransformPropagator* propagator) const {
  NVF_REQUIRE(propagator, "traverse: expected a propagator, but got none");
  for (const auto& [from, to] : edges_) propagator->propagate(from, to);
}

namespace scheduler_utils {

void transformAllLike(TensorView* reference, const std::vector<TensorView*>& selected_tvs, int64_t pos) {
  TransformPropagator propagator(reference, pos);
  require_alongside("transformAllLike", reference, selected_tvs);
  const SetSelector selector({selected_tvs.begin(), selected_tvs.end()});
  MaxLogicalDomainInfoSpanningTree(reference, selected_tvs.empty() ? nullptr : &selector).traverse(&propagator);
}

void parallelizeAllLike(TensorView* reference, int64_t pos, const std::vector<TensorView*>& selected_tvs,
                        const std::unordered_set<ParallelType>& selected_parallel_types, bool /*propagate_padding*/) {
  pos = wrap_position("parallelizeAllLike", reference, pos);
  require_alongside("parallelizeAllLike", reference, selected_tvs);
  const TensorGraph graph(*reference->fusion(), reference);
  const auto labels = label_loops(graph, reference);
  for (const TensorView* tensor : selected_tvs.empty() ? graph.tensors() : selected_tvs) {
    if (tensor->isFusionInput()) continue;
    for (IterDomain* id : tensor->getLoopDomain()) {
      const auto label = labels.find(id);
      if (label == labels.end() || label->second >= pos) continue;
      const ParallelType type = reference->axis(label->second)->getParallelType();
      if (selected_parallel_types.empty() || selected_parallel_types.contains(type)) id->parallelize(type);
    }
  }
}

void boundedTransformBackward(TensorView* from, int64_t pos, const std::vector<TensorView*>& to,
                              bool propagate_parallel_type) {
  pos = wrap_position("boundedTransformBackward", from, pos);
  require_alongside("boundedTransformBackward", from, to);
  NVF_REQUIRE(!to.empty(), "boundedTransformBackward: expected at least one tensor to stop at");
  // Those in `to` are the boundary, and stay as they are.
  std::vector<TensorView*> between = {from};
  std::unordered_set<const Val*> follows_boundary(to.begin(), to.end());
  for (const Expr* expr : exprsBetween({to.begin(), to.end()}, {from})) {
    if (std::ranges::none_of(expr->inputs(), [&](const Val* input) { return follows_boundary.contains(input); }))
      continue;
    for (Val* output : expr->outputs()) {
      if (output->isA<TensorView>() && follows_boundary.insert(output).second)
        between.push_back(output->as<TensorView>());
    }
  }
  transformAllLike(from, between, pos);
  if (propagate_parallel_type) {
    using enum ParallelType;
    parallelizeAllLike(from, pos, between, {Serial, Unroll, Unswitch, TIDx, TIDy, TIDz, BIDx, BIDy, BIDz});
  }
}

}  // namespace scheduler_utils
}  // namespace nvfuser

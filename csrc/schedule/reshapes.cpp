#include "schedule/reshapes.h"

#include <algorithm>

namespace nvfuser {

std::optional<std::pair<ReshapeSide, ReshapeSide>> ReshapeSide::of(const TensorView& producer,
                                                                   const TensorView& consumer) {
  if (consumer.definition()->kind() != OpKind::Reshape) return std::nullopt;
  const Domain& root = consumer.getRootDomain();
  const Domain from = producer.dims();
  const Domain to = consumer.dims();
  if (root.size() != from.size()) return std::nullopt;
  const Run changed = {std::ranges::mismatch(root, to).in1 - root.begin(),
                       std::mismatch(root.rbegin(), root.rend(), to.rbegin(), to.rend()).first - root.rbegin()};
  if (changed.first + changed.second >= std::min(from.size(), to.size())) return std::nullopt;
  return std::pair(ReshapeSide(from, changed), ReshapeSide(to, changed));
}

Domain ReshapeSide::axes(Run run) const {
  return {dims_.begin() + static_cast<ptrdiff_t>(run.first), dims_.end() - static_cast<ptrdiff_t>(run.second)};
}

std::map<ReshapeSide::Run, IterDomain*> ReshapeSide::flattenings(const std::vector<Expr*>& steps) const {
  std::map<Run, IterDomain*> found;
  std::unordered_map<const Val*, Run> runs;
  const auto note = [&](IterDomain* id, Run run) {
    runs[id] = run;
    if (run.first <= changed_.first && run.second <= changed_.second) found[run] = id;
  };
  for (size_t axis = 0; axis < dims_.size(); ++axis) note(dims_[axis], {axis, dims_.size() - 1 - axis});
  for (const Expr* step : steps) {
    if (step->kind() != OpKind::Merge || !runs.contains(step->input(0)) || !runs.contains(step->input(1))) continue;
    const Run outer = runs.at(step->input(0));
    const Run inner = runs.at(step->input(1));
    if (inner.first + outer.second == dims_.size())
      note(step->output(0)->as<IterDomain>(), {outer.first, inner.second});
  }
  return found;
}

Domain ReshapeSide::cut(IterDomain* flat, const std::function<Domain(const Expr&, IterDomain*)>& split) const {
  Domain pieces = axes(changed_);
  size_t first = 0;
  for (size_t last = pieces.size() - 1; first < last;) {
    const bool is_inner = pieces[last]->extent()->constantInt().has_value();
    IterDomain*& piece = pieces[is_inner ? last-- : first++];
    const int64_t factor = piece->extent()->constantInt().value_or(0);
    const Domain parts = factor > 0 ? split(Expr(OpKind::Split, "split", {}, {}, {factor, is_inner}), flat) : Domain();
    if (parts.empty()) return {};
    piece = parts[is_inner];
    flat = parts[!is_inner];
  }
  pieces[first] = flat;
  return pieces;
}

std::vector<AxisPairs::Pair> pair_across_reshape(const TensorView& producer, const std::vector<Expr*>& producer_steps,
                                                 const TensorView& consumer, const std::vector<Expr*>& consumer_steps) {
  const auto sides = ReshapeSide::of(producer, consumer);
  if (!sides) return {};
  const auto& [operand, result] = *sides;
  const auto operand_flats = operand.flattenings(producer_steps);
  const auto result_flats = result.flattenings(consumer_steps);
  std::vector<AxisPairs::Pair> pairs;
  for (const auto& [run, flat] : operand_flats) {
    if (result_flats.contains(run)) pairs.push_back({flat, result_flats.at(run)});
  }
  const auto among = [](const std::vector<Expr*>& steps) {
    return [&steps](const Expr& like, IterDomain* axis) {
      const auto found = std::ranges::find_if(
          steps, [&](const Expr* step) { return step->input(0) == axis && are_alike(*step, like); });
      return found == steps.end() ? Domain() : as_axes((*found)->outputs());
    };
  };
  const ReshapeSide::Run changed = operand.changed();
  if (operand_flats.contains(changed)) {
    for (size_t i = 0; IterDomain* piece : result.cut(operand_flats.at(changed), among(producer_steps)))
      pairs.push_back({piece, result.axes(changed)[i++]});
  }
  if (result_flats.contains(changed)) {
    for (size_t i = 0; IterDomain* piece : operand.cut(result_flats.at(changed), among(consumer_steps)))
      pairs.push_back({operand.axes(changed)[i++], piece});
  }
  return pairs;
}

}  // namespace nvfuser

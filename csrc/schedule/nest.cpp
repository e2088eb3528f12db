#include "schedule/nest.h"

#include <algorithm>
#include <ranges>

#include "schedule/axis_pairs.h"
#include "support/require.h"

namespace nvfuser {
namespace {

constexpr int64_t kLongestLoop = int64_t{1} << 48;

Index swizzled(SwizzleType type, const Index& x, const Index& y, Number extent, bool is_undone) {
  const Index shift = x % extent;
  if (type == SwizzleType::XOR) return bitwise_xor(y, shift, extent.value);
  return (is_undone ? y + extent - shift : y + shift) % extent;
}

}  // namespace

Nest::Nest(const TensorView& tensor, const Shape& root_shape, const LoopPath& path, const std::optional<Host>& host)
    : tensor_(&tensor) {
  const Domain& root = evaluated_domain(tensor);
  for (size_t i = 0; i < root.size(); ++i) {
    const Number size = root[i]->extent()->constantInt() ? root_shape[i] : Number::dynamic(root_shape[i]);
    axes_[root[i]] = size.value > 1 ? add_axis(size) : kUnit;
  }
  // Consumers see the axes that these make, whatever their sizes.
  for (const Expr* transform : transformsBetween(root, tensor.getLogicalDomain())) add_step(*transform, true);
  root_steps_ = steps_.size();
  const std::vector<Axis> shared = host ? follow(*host, path.scope) : std::vector<Axis>();
  for (const Expr* transform : transformsBetween(tensor.getLogicalDomain(), tensor.getLoopDomain())) {
    if (!axes_.contains(transform->output(0))) add_step(*transform, false);
  }
  loops_.assign(path.loops.size(), kUnit);
  for (int64_t axis = 0; axis < tensor.nDims(); ++axis)
    loops_[path.depths[axis]] = widened(axes_.at(tensor.axis(axis)));
  const auto is_same = [&](Axis a, Axis b) { return a == b || (extent(a) == 1 && extent(b) == 1); };
  if (!std::equal(shared.begin(), shared.end(), loops_.begin(), is_same)) refuse_inlining();
  for (Axis axis = 0; axis < std::ssize(extents_); ++axis) {
    if (std::ranges::count(loops_, axis) != (step_from(axis) ? 0 : 1)) refuse_inlining();
  }
  if (tensor.getMemoryType() != MemoryType::Shared) return;
  for (const Expr* transform : transformsBetween(tensor.getLogicalDomain(), tensor.getMaybeAllocationDomain())) {
    if (!axes_.contains(transform->output(0))) add_side_step(*transform);
  }
}

void Nest::refuse_inlining() const {
  fail("{}: axis {} cannot be inlined, since for these sizes its consumer's loops do not count the same elements",
       tensor_->toString(), tensor_->getComputeAtPosition() - 1);
}

Nest::Axis Nest::add_axis(Number extent, bool is_lacking) {
  extents_.push_back(extent);
  is_lacking_.push_back(is_lacking);
  return static_cast<Axis>(extents_.size()) - 1;
}

const Nest::Step* Nest::step_from(Axis axis) const {
  const auto found = std::ranges::find_if(steps_, [&](const Step& step) { return std::ranges::count(step.in, axis); });
  return found == steps_.end() ? nullptr : &*found;
}

Nest::Axis Nest::widened(Axis axis) const {
  const Step* step = step_from(axis);
  const bool widens = step && std::ranges::any_of(step->in, [&](Axis in) { return is_lacking_[in]; });
  return widens ? widened(step->out[0]) : axis;
}

std::vector<Number> Nest::results_of(const Expr& transform, Step& step) const {
  const Number first = extent(step.in[0]);
  const Number last = extent(step.in.back());
  std::vector<Number> made = {first, last};
  if (step.kind == OpKind::Merge) {
    NVF_REQUIRE(first.value <= kLongestLoop / last.value, "{}: a merge of extents {} and {} makes too long a loop",
                tensor_->toString(), first.value, last.value);
    made = {first * last};
  } else if (step.kind == OpKind::Split) {
    const int64_t rest = ceil_div(first.value, transform.attribute(0));
    made = {first.is_dynamic ? Number::dynamic(rest) : rest, transform.attribute(0)};
    if (!transform.attribute(1)) std::swap(made[0], made[1]);
  } else {
    step.swizzle = static_cast<SwizzleType>(transform.attribute(0));
    NVF_REQUIRE(step.swizzle != SwizzleType::XOR || last == floor_pow2(last.value),
                "{}: the second axis of an XOR swizzle needs an extent that is a power of two, but has {}",
                tensor_->toString(), last.value);
  }
  return made;
}

bool Nest::passes_units(Step& step, size_t results) {
  if (std::ranges::count(step.in, kUnit) == 0) return false;
  step.out = step.in;
  if (step.kind != OpKind::Swizzle) step.out.assign(results, std::max(step.in[0], step.in.back()));
  return true;
}

void Nest::add_side_step(const Expr& transform) {
  Step step{transform.kind()};
  for (const Val* input : transform.inputs()) step.in.push_back(axes_.at(input));
  const std::vector<Number> made = results_of(transform, step);
  if (!passes_units(step, made.size())) {
    for (const Number size : made) step.out.push_back(add_axis(size));
    side_steps_.push_back(step);
  }
  for (size_t i = 0; i < step.out.size(); ++i) axes_[transform.output(i)] = step.out[i];
}

void Nest::add_step(const Expr& transform, bool keeps_units) {
  Step step{transform.kind()};
  for (const Val* input : transform.inputs()) {
    if (keeps_units && axes_.at(input) == kUnit) axes_[input] = add_axis(1);
    step.in.push_back(widened(axes_.at(input)));
  }
  const std::vector<Number> made = results_of(transform, step);
  const bool is_trivial = passes_units(step, made.size());
  if (const Step* followed = is_trivial ? nullptr : step_from(step.in[0])) {
    if (followed->kind != step.kind || followed->in != step.in || extent(followed->out.back()) != made.back())
      refuse_inlining();
    step.out = followed->out;
  } else if (!is_trivial) {
    for (const Number size : made) step.out.push_back(add_axis(size));
    steps_.push_back(step);
  }
  for (size_t i = 0; i < step.out.size(); ++i) axes_[transform.output(i)] = step.out[i];
}

std::vector<Nest::Axis> Nest::follow(const Host& host, size_t shared_loops) {
  const Nest& theirs = host.nest;
  const std::span shared(theirs.loops_.data(), shared_loops);
  std::unordered_set<Axis> is_needed(shared.begin(), shared.end());
  for (const Step& step : theirs.steps_ | std::views::reverse) {
    if (std::ranges::any_of(step.out, [&](Axis out) { return is_needed.contains(out); }))
      is_needed.insert(step.in.begin(), step.in.end());
  }
  std::unordered_map<Axis, Axis> own;
  for (const auto& [producer, consumer] : pair_evaluated_axes(*tensor_, host.tensor)) {
    // The host's steps start where this tensor's have repeated a reshape.
    for (const Expr* transform : transformsBetween(tensor_->getLogicalDomain(), {producer})) {
      if (!axes_.contains(transform->output(0))) add_step(*transform, false);
    }
    if (extent(axes_.at(producer)) != 1) own[theirs.axes_.at(consumer)] = axes_.at(producer);
  }
  const auto is_own = [&](Axis axis) { return own.contains(axis); };
  for (Step step : theirs.steps_) {
    if (!is_needed.contains(step.in[0]) || std::ranges::none_of(step.in, is_own)) continue;
    if (step.kind == OpKind::Swizzle && !std::ranges::all_of(step.in, is_own)) refuse_inlining();
    for (Axis& in : step.in) in = is_own(in) ? own.at(in) : add_axis(theirs.extent(in), true);
    for (Axis& out : step.out) {
      const Axis copy = add_axis(theirs.extent(out));
      own[std::exchange(out, copy)] = copy;
    }
    steps_.push_back(std::move(step));
  }
  std::vector<Axis> loops;
  for (const Axis axis : shared) loops.push_back(is_own(axis) ? own.at(axis) : kUnit);
  return loops;
}

Nest::Point Nest::backward(std::span<const Index> positions) const {
  Point point{std::vector<Index>(extents_.size())};
  std::vector<Index>& values = point.values;
  for (size_t depth = 0; depth < loops_.size(); ++depth) {
    if (extent(loops_[depth]) == 1) continue;
    values[loops_[depth]] = positions[depth];
    point.in_root &= Condition::below(positions[depth], extent(loops_[depth]));
  }
  point.in_logical = point.in_root;
  for (size_t i = steps_.size(); i-- > 0;) {
    const auto& [kind, in, out, swizzle] = steps_[i];
    if (kind == OpKind::Merge) {
      if (extent(in[0]) != 1) values[in[0]] = values[out[0]] / extent(in[1]);
      values[in[1]] = extent(in[0]) == 1 ? values[out[0]] : values[out[0]] % extent(in[1]);
    } else if (kind == OpKind::Split) {
      const Index whole = values[out[0]] * extent(out[1]) + values[out[1]];
      if (extent(in[0]) != extent(out[0]) * extent(out[1])) point.in_root &= Condition::below(whole, extent(in[0]));
      if (extent(in[0]) != 1) values[in[0]] = whole;
    } else {
      values[in[0]] = values[out[0]];
      values[in[1]] = swizzled(swizzle, values[out[0]], values[out[1]], extent(in[1]), true);
    }
    if (i >= root_steps_) point.in_logical = point.in_root;
  }
  for (const Step& step : side_steps_) apply(step, values);
  return point;
}

void Nest::apply(const Step& step, std::vector<Index>& values) const {
  const auto& [kind, in, out, swizzle] = step;
  if (kind == OpKind::Merge) {
    values[out[0]] = values[in[0]] * extent(in[1]) + values[in[1]];
  } else if (kind == OpKind::Split) {
    values[out[0]] = values[in[0]] / extent(out[1]);
    values[out[1]] = values[in[0]] % extent(out[1]);
  } else {
    values[out[0]] = values[in[0]];
    values[out[1]] = swizzled(swizzle, values[in[0]], values[in[1]], extent(in[1]), false);
  }
}

Index Nest::respelt(const Index& coordinate, const Point& point) const {
  if (coordinate.is_affine()) return coordinate;
  std::vector<Index> digits = point.values;
  for (const Step& step : steps_) {
    if (step.kind != OpKind::Split) continue;
    apply(step, digits);
    for (const Axis out : step.out) {
      if (digits[out] == coordinate) return point.values[out];
    }
  }
  return coordinate;
}

std::vector<Index> Nest::forward(std::span<const Index> coordinates, std::span<const Index> in_general,
                                 const Nest& reader, const Point& point) const {
  std::vector<Index> values(extents_.size());
  // A reshape's divisions cancel with the steps that undo it only within the reader's domain, which its loops may
  // overshoot. So the steps are taken in general too, as far as they involve no axis that this tensor lacks.
  std::vector<bool> has_general(extents_.size());
  const Substitution at_point = at_coordinates(reader.root_coordinates(point));
  std::vector<Index> general(extents_.size());
  const auto respell = [&](Axis axis) {
    if (has_general[axis] && general[axis].is_affine()) values[axis] = general[axis].substitute(at_point);
  };
  for (size_t i = 0; const IterDomain* id : tensor_->dims()) {
    if (const Axis axis = axes_.at(id); extent(axis) != 1) {
      values[axis] = reader.respelt(coordinates[i], point);
      has_general[axis] = !in_general.empty();
      if (has_general[axis]) general[axis] = in_general[i];
      if (!values[axis].is_affine()) respell(axis);
    }
    ++i;
  }
  // Where the reader took the same step on the same values, it has the answer in its simplest form. On an axis that
  // this tensor lacks, any value gives the element.
  const auto is_same_input = [&](Axis own, Axis other) {
    return extent(own) == reader.extent(other) && (is_lacking_[own] || values[own] == point.values[other]);
  };
  for (const Step& step : std::span(steps_).subspan(root_steps_)) {
    const auto same = std::ranges::find_if(reader.steps_, [&](const Step& other) {
      return other.kind == step.kind && other.swizzle == step.swizzle &&
             reader.extent(other.out.back()) == extent(step.out.back()) &&
             std::ranges::equal(step.in, other.in, is_same_input);
    });
    if (same == reader.steps_.end()) apply(step, values);
    apply(step, general);
    for (size_t i = 0; i < step.out.size(); ++i) {
      has_general[step.out[i]] = has_general[step.in[0]] && has_general[step.in.back()];
      respell(step.out[i]);
      if (same != reader.steps_.end()) values[step.out[i]] = point.values[same->out[i]];
      if (extent(step.out[i]) == 1) values[step.out[i]] = general[step.out[i]] = 0;
    }
  }
  for (const Step& step : side_steps_) apply(step, values);
  return values;
}

std::vector<Index> Nest::root_coordinates(const Point& point) const {
  std::vector<Index> found;
  for (const IterDomain* id : evaluated_domain(*tensor_))
    found.push_back(axes_.at(id) == kUnit ? Index() : point.values[axes_.at(id)]);
  return found;
}

std::vector<Index> Nest::coordinates(const Point& point) const {
  std::vector<Index> found;
  for (const IterDomain* id : tensor_->dims())
    found.push_back(axes_.at(id) == kUnit ? Index() : point.values[axes_.at(id)]);
  return found;
}

std::vector<Nest::Axis> Nest::storage_axes(const std::vector<bool>& is_kept, const Domain& allocation) const {
  constexpr int kKept = 1;
  constexpr int kDropped = 2;
  constexpr int kSwizzle = 4;
  std::vector<int> feeds(extents_.size());
  std::vector<Axis> order;
  for (size_t depth = 0; depth < loops_.size(); ++depth) {
    if (loops_[depth] == kUnit) continue;
    feeds[loops_[depth]] = is_kept[depth] ? kKept : kDropped;
    if (allocation.empty()) order.push_back(loops_[depth]);
  }
  // An allocation domain that only orders the logical axes does not undo a swizzle.
  const bool only_orders = std::ranges::is_permutation(allocation, tensor_->getLogicalDomain());
  for (const Step& step : steps_ | std::views::reverse) {
    const int swizzles = only_orders && step.kind == OpKind::Swizzle ? kSwizzle : 0;
    for (const Axis in : step.in) feeds[in] = feeds[step.out[0]] | feeds[step.out.back()] | swizzles;
  }
  const auto is_mixed = [&](Axis axis) { return feeds[axis] > kDropped; };
  std::vector<bool> is_aside(extents_.size());
  for (const Step& step : side_steps_) {
    for (const Axis out : step.out) {
      feeds[out] = feeds[step.in[0]] | feeds[step.in.back()];
      is_aside[out] = true;
    }
  }
  for (size_t i = 0; i < allocation.size(); ++i) {
    const Axis axis = axes_.at(allocation[i]);
    if (axis == kUnit) continue;
    NVF_REQUIRE(!is_aside[axis] || !is_mixed(axis),
                "{}: axis {} of its allocation domain is not on the way from its logical domain to its loops, and "
                "spans block or inlined loops as well as others",
                tensor_->toString(), i);
    order.push_back(widened(axis));
  }
  for (const Step& step : steps_) {
    const auto is_listed = [&](Axis axis) { return std::ranges::count(order, axis) != 0; };
    if (!is_mixed(step.in[0]) || std::ranges::none_of(step.in, is_listed)) continue;
    if (step.kind == OpKind::Swizzle) {
      for (size_t i = 0; i < 2; ++i) std::ranges::replace(order, step.in[i], step.out[i]);
      continue;
    }
    order.insert(std::ranges::find_first_of(order, step.in), step.out.begin(), step.out.end());
    for (const Axis in : step.in) std::erase(order, in);
  }
  std::erase_if(order, [&](Axis axis) { return feeds[axis] != kKept; });
  return order;
}

}  // namespace nvfuser

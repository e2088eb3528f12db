#include "schedule/axis_pairs.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "schedule/reshapes.h"

namespace nvfuser {
namespace {

constexpr int64_t kUnshared = -1;
constexpr int64_t kChanged = -2;

/// The extent that a size was asked of, if it was.
const Val* origin_of(const Val* size) {
  const Expr* query = size->definition();
  if (!query || query->kind() != OpKind::Size) return size;
  return origin_of(query->input(0)->as<TensorView>()->dims()[query->attribute(0)]->extent());
}

/// Whether a size that an op was given is known to be the extent of this axis.
bool is_extent_of(const Val* size, const IterDomain* id) {
  if (size->constantInt()) return size->constantInt() == id->extent()->constantInt();
  return origin_of(size) == origin_of(id->extent());
}

bool takes_whole_axis(const Expr& slice, const Domain& from, size_t axis) {
  const Val* stop = slice.input(1 + from.size() + axis);
  const int64_t length = from[axis]->extent()->constantInt().value_or(std::numeric_limits<int64_t>::max());
  return slice.input(1 + axis)->constantInt() == 0 && slice.input(1 + 2 * from.size() + axis)->constantInt() == 1 &&
         (is_extent_of(stop, from[axis]) || stop->constantInt().value_or(-1) >= length);
}

bool is_padded(const Expr& pad, int64_t axes_after) {
  const size_t before = 2 + 2 * axes_after;
  return before < pad.inputs().size() &&
         (pad.input(before)->constantInt() != 0 || pad.input(before + 1)->constantInt() != 0);
}

/// A reshape keeps the axes at either end that it gives their own sizes.
void keep_ends(const Expr& reshape, const Domain& from, std::vector<int64_t>& sources) {
  const int64_t most = std::min(std::ssize(from), std::ssize(sources));
  int64_t front = 0;
  for (; front < most && is_extent_of(reshape.input(1 + front), from[front]); ++front) sources[front] = front;
  for (int64_t back = 1; front + back <= most; ++back) {
    if (!is_extent_of(*(reshape.inputs().end() - back), *(from.end() - back))) break;
    *(sources.end() - back) = std::ssize(from) - back;
  }
}

/// Returns the operand's axis for each of the result's.
std::vector<int64_t> source_axes(const Expr& expr, const TensorView& operand, int64_t rank) {
  const Domain from = operand.dims();
  const std::vector<int64_t>& attributes = expr.attributes();
  std::vector<int64_t> sources(rank, kChanged);
  if (expr.kind() == OpKind::Reshape) keep_ends(expr, from, sources);
  for (int64_t axis = 0, next = 0; axis < rank; ++axis) {
    const auto unless = [&](bool is_changed) { return is_changed ? kChanged : axis; };
    int64_t& source = sources[axis];
    switch (expr.kind()) {
      case OpKind::Elementwise:
      case OpKind::Cast:
      case OpKind::Expand:
      case OpKind::Reduce:
        source = std::max(axis - rank + std::ssize(from), kUnshared);
        break;
      case OpKind::Broadcast:
        source = attributes[axis] ? kUnshared : next++;
        break;
      case OpKind::Permute:
        source = attributes[axis];
        break;
      case OpKind::Squeeze:
      case OpKind::Select:
        while (std::ranges::count(attributes, next) != 0) ++next;
        source = next++;
        break;
      case OpKind::Slice:
        source = unless(!takes_whole_axis(expr, from, axis));
        break;
      case OpKind::Pad:
        source = unless(is_padded(expr, rank - 1 - axis));
        break;
      case OpKind::Cat:
      case OpKind::Scan:
        source = unless(axis == attributes[0]);
        break;
      case OpKind::Gather:
        source = unless(expr.input(0) == &operand);
        break;
      default:
        break;
    }
  }
  return sources;
}

class PairFollower {
 public:
  explicit PairFollower(AxisPairs& pairs) : pairs_(pairs) {}

  void follow(const std::vector<Expr*>& producer_steps, const std::vector<Expr*>& consumer_steps) {
    for (size_t known = 0; known != pairs_.same.size() + pairs_.unshared.size();) {
      known = pairs_.same.size() + pairs_.unshared.size();
      for (const Expr* step : producer_steps) pass_unshared(*step, &AxisPairs::Pair::producer);
      for (const Expr* step : consumer_steps) {
        pass_unshared(*step, &AxisPairs::Pair::consumer);
        for (const Expr* other : producer_steps) pass_both(*other, *step);
      }
    }
  }

 private:
  void add(const AxisPairs::Pair& pair) {
    if (!pairs_.are_paired(pair.producer, pair.consumer)) pairs_.same.push_back(pair);
  }

  void pass_unshared(const Expr& step, IterDomain* AxisPairs::Pair::* side) {
    Domain shared = as_axes(step.inputs());
    std::erase_if(shared, [&](const IterDomain* id) { return pairs_.unshared.contains(id); });
    const Domain outputs = as_axes(step.outputs());
    if (shared.empty()) pairs_.unshared.insert(outputs.begin(), outputs.end());
    if (step.kind() != OpKind::Merge || shared.size() != 1) return;
    for (AxisPairs::Pair pair : std::vector(pairs_.same)) {
      if (std::exchange(pair.*side, outputs[0]) == shared[0]) add(pair);
    }
  }

  void pass_both(const Expr& producer, const Expr& consumer) {
    const auto paired = [&](IterDomain* own, IterDomain* other) { return pairs_.are_paired(own, other); };
    if (!are_alike(producer, consumer) ||
        !std::ranges::equal(as_axes(producer.inputs()), as_axes(consumer.inputs()), paired))
      return;
    for (size_t i = 0; i < producer.outputs().size(); ++i) {
      add({producer.output(i)->as<IterDomain>(), consumer.output(i)->as<IterDomain>()});
    }
  }

  AxisPairs& pairs_;
};

}  // namespace

bool AxisPairs::are_paired(IterDomain* producer, IterDomain* consumer) const {
  return std::ranges::find(same, Pair{producer, consumer}) != same.end();
}

AxisPairs pair_logical_axes(const TensorView& producer, const TensorView& consumer) {
  const Expr& expr = *consumer.definition();
  const Domain from = producer.dims();
  const Domain& to = consumer.getMaybeRootDomain();
  AxisPairs pairs;
  for (size_t axis = 0; const int64_t source : source_axes(expr, producer, std::ssize(to))) {
    if (source >= 0) pairs.same.push_back({from[source], to[axis]});
    if (source == kUnshared) pairs.unshared.insert(to[axis]);
    ++axis;
  }
  if (expr.kind() == OpKind::Squeeze) {
    for (const int64_t axis : expr.attributes()) pairs.unshared.insert(from[axis]);
  }
  return pairs;
}

AxisPairs pair_loop_axes(const TensorView& producer, const TensorView& consumer) {
  AxisPairs pairs = pair_logical_axes(producer, consumer);
  const std::vector<Expr*> producer_steps = transformsBetween(producer.getLogicalDomain(), producer.getLoopDomain());
  const std::vector<Expr*> consumer_steps = transformsBetween(consumer.getMaybeRootDomain(), consumer.getLoopDomain());
  std::ranges::copy(pair_across_reshape(producer, producer_steps, consumer, consumer_steps),
                    std::back_inserter(pairs.same));
  PairFollower(pairs).follow(producer_steps, consumer_steps);
  return pairs;
}

std::vector<int64_t> common_loops(const TensorView& producer, const TensorView& consumer) {
  const AxisPairs pairs = pair_loop_axes(producer, consumer);
  std::vector<int64_t> positions;
  for (int64_t position = 0; position < consumer.nDims() && std::ssize(positions) < producer.nDims(); ++position) {
    if (pairs.unshared.contains(consumer.axis(position))) continue;
    if (!pairs.are_paired(producer.axis(std::ssize(positions)), consumer.axis(position))) break;
    positions.push_back(position);
  }
  return positions;
}

bool are_alike(const Expr& transform, const Expr& other) {
  return transform.kind() == other.kind() && transform.attributes() == other.attributes();
}

Domain as_axes(const std::vector<Val*>& vals) {
  Domain axes;
  for (Val* val : vals) axes.push_back(val->as<IterDomain>());
  return axes;
}

}  // namespace nvfuser

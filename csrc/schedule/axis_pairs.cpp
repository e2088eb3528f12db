#include "schedule/axis_pairs.h"

#include <algorithm>
#include <utility>

#include "graph/factored_view.h"
#include "schedule/reshapes.h"

namespace nvfuser {
namespace {

constexpr int64_t kUnshared = -1;
constexpr int64_t kChanged = -2;

/// Returns the operand's axis for each of the result's.
std::vector<int64_t> source_axes(const Expr& expr, const TensorView& operand, int64_t rank) {
  const Domain from = operand.dims();
  const std::vector<int64_t>& attributes = expr.attributes();
  std::vector<int64_t> sources(rank, kChanged);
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
      case OpKind::Squeeze:
      case OpKind::Select:
        while (std::ranges::count(attributes, next) != 0) ++next;
        source = next++;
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

const Domain& evaluated_domain(const TensorView& tensor) {
  return is_factored(tensor) ? tensor.getRootDomain() : tensor.getLogicalDomain();
}

std::vector<AxisPairs::Pair> pair_with_root(const TensorView& producer, const TensorView& consumer) {
  using enum OpKind;
  const OpKind kind = consumer.definition()->kind();
  const Domain& root = consumer.getRootDomain();
  // A program may have given the tensor another definition, which knows nothing of its root domain.
  if ((kind != Reshape && kind != Permute && kind != Slice && kind != Pad) || std::ssize(root) != producer.rank())
    return {};
  std::vector<AxisPairs::Pair> pairs;
  for (IterDomain* id : producer.dims()) pairs.push_back({id, root[pairs.size()]});
  return pairs;
}

AxisPairs pair_logical_axes(const TensorView& producer, const TensorView& consumer) {
  const Expr& expr = *consumer.definition();
  const Domain from = producer.dims();
  AxisPairs pairs{pair_with_root(producer, consumer)};
  if (!pairs.same.empty()) {
    std::erase_if(pairs.same, [&](const AxisPairs::Pair& pair) {
      return pair.consumer->uses().empty() && std::ranges::count(consumer.getLogicalDomain(), pair.consumer) == 0;
    });
    return pairs;
  }
  const Domain& to = evaluated_domain(consumer);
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

std::vector<AxisPairs::Pair> pair_evaluated_axes(const TensorView& producer, const TensorView& consumer) {
  if (consumer.definition()->kind() != OpKind::Reshape) return pair_logical_axes(producer, consumer).same;
  const std::vector<AxisPairs::Pair> all = pair_loop_axes(producer, consumer).same;
  std::vector<AxisPairs::Pair> pairs;
  for (const IterDomain* id : consumer.getLogicalDomain()) {
    // The last is the nearest to the producer's loops.
    const auto found = std::ranges::find(all.rbegin(), all.rend(), id, &AxisPairs::Pair::consumer);
    if (found != all.rend()) pairs.push_back(*found);
  }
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

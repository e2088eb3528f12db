// The members of TensorView that change its loop domain.

#include <algorithm>
#include <unordered_set>

#include "ir/fusion.h"
#include "ir/tensor_view.h"
#include "support/require.h"

namespace nvfuser {
namespace {

Val* extent_op(const char* op, Val* a, Val* b) {
  Fusion* fusion = a->fusion();
  const auto define = [&](OpKind kind, const char* name, std::vector<Val*> operands) {
    Val* result = fusion->create<Val>(DataType::Int);
    fusion->create<Expr>(kind, name, std::move(operands), std::vector{result});
    return result;
  };
  const auto widened = [&](Val* x) { return x->dtype() == DataType::Int ? x : define(OpKind::Cast, "cast", {x}); };
  return define(OpKind::Elementwise, op, {widened(a), widened(b)});
}

Val* extent_divided(Val* extent, int64_t factor) {
  Fusion* fusion = extent->fusion();
  if (const auto known = extent->constantInt()) return fusion->create<Val>(*known / factor + (*known % factor != 0));
  return extent_op("div", extent_op("add", extent, fusion->create<Val>(factor - 1)), fusion->create<Val>(factor));
}

Val* extent_product(Val* a, Val* b) {
  const auto outer = a->constantInt();
  const auto inner = b->constantInt();
  int64_t product = 0;
  if (!outer || !inner || __builtin_mul_overflow(*outer, *inner, &product)) return extent_op("mul", a, b);
  return a->fusion()->create<Val>(product);
}

IterDomain* copy_axis(const IterDomain* id, IterType type) {
  auto* copy = id->fusion()->create<IterDomain>(id->extent(), type);
  copy->parallelize(id->getParallelType());
  return copy;
}

Domain transform(OpKind kind, const Domain& inputs, const std::vector<int64_t>& attributes) {
  Fusion* fusion = inputs[0]->fusion();
  const auto axis = [&](Val* extent, const IterDomain* like) {
    return fusion->create<IterDomain>(extent, like->getIterType());
  };
  Domain outputs;
  const char* name = "swizzle";
  if (kind == OpKind::Split) {
    name = "split";
    outputs = {axis(extent_divided(inputs[0]->extent(), attributes[0]), inputs[0]),
               axis(fusion->create<Val>(attributes[0]), inputs[0])};
    if (!attributes[1]) std::swap(outputs[0], outputs[1]);
  } else if (kind == OpKind::Merge) {
    name = "merge";
    outputs = {axis(extent_product(inputs[0]->extent(), inputs[1]->extent()), inputs[inputs[0]->isBroadcast()])};
  } else {
    outputs = {axis(inputs[0]->extent(), inputs[0]), axis(inputs[1]->extent(), inputs[1])};
  }
  fusion->create<Expr>(kind, name, std::vector<Val*>(inputs.begin(), inputs.end()),
                       std::vector<Val*>(outputs.begin(), outputs.end()), attributes);
  return outputs;
}

}  // namespace

Domain repeatTransform(const Expr& model, const Domain& inputs) {
  return transform(model.kind(), inputs, model.attributes());
}

bool derivesFrom(const Domain& from, const Domain& to) {
  std::vector<const Val*> leaves(from.begin(), from.end());
  for (const Expr* step : transformsBetween(from, to)) {
    for (const Val* input : step->inputs()) {
      if (std::erase(leaves, input) == 0) return false;
    }
    leaves.insert(leaves.end(), step->outputs().begin(), step->outputs().end());
  }
  return std::ranges::is_permutation(leaves, std::vector<const Val*>(to.begin(), to.end()));
}

IterDomain* TensorView::transformable(std::string_view op, int64_t position) const {
  IterDomain* id = loop_[position];
  NVF_REQUIRE(id->getParallelType() == ParallelType::Serial, "{}: axis {} of {} is already parallelized", op, position,
              toString());
  NVF_REQUIRE(position >= compute_at_, "{}: axis {} of {} is inlined, so its loop is also a consumer's", op, position,
              toString());
  return id;
}

void TensorView::setLoopDomain(Domain loop) {
  fusion()->requireOwned("setLoopDomain", this);
  for (const IterDomain* id : loop) fusion()->requireOwned("setLoopDomain", id);
  NVF_REQUIRE(derivesFrom(logical_, loop), "setLoopDomain: these axes do not cover the logical domain of {} once",
              toString());
  compute_at_ = std::min<int64_t>(compute_at_, std::ranges::mismatch(loop, loop_).in1 - loop.begin());
  loop_ = std::move(loop);
}

TensorView* TensorView::split(int64_t axis, int64_t factor, bool inner_split) {
  fusion()->requireOwned("split", this);
  axis = wrapAxis("split", axis, nDims());
  NVF_REQUIRE(factor > 0 && factor < (int64_t{1} << 31), "split: expected a factor from 1 to 2^31, but got {}", factor);
  const Domain parts = transform(OpKind::Split, {transformable("split", axis)}, {factor, inner_split});
  loop_[axis] = parts[1];
  loop_.insert(loop_.begin() + axis, parts[0]);
  return this;
}

TensorView* TensorView::merge(int64_t axis_o, int64_t axis_i) {
  fusion()->requireOwned("merge", this);
  axis_o = wrapAxis("merge", axis_o, nDims());
  axis_i = wrapAxis("merge", axis_i, nDims());
  NVF_REQUIRE(axis_o != axis_i, "merge: expected two different axes, but got {} twice", axis_o);
  const Domain parts = {transformable("merge", axis_o), transformable("merge", axis_i)};
  NVF_REQUIRE(parts[0]->isReduction() == parts[1]->isReduction(),
              "merge: only one of axes {} and {} of {} is a reduction", axis_o, axis_i, toString());
  loop_[std::min(axis_o, axis_i)] = transform(OpKind::Merge, parts, {})[0];
  loop_.erase(loop_.begin() + std::max(axis_o, axis_i));
  return this;
}

TensorView* TensorView::swizzle(SwizzleType type, int64_t x, int64_t y) {
  fusion()->requireOwned("swizzle", this);
  x = wrapAxis("swizzle", x, nDims());
  y = wrapAxis("swizzle", y, nDims());
  NVF_REQUIRE(x != y, "swizzle: expected two different axes, but got {} twice", x);
  const Domain plain = {transformable("swizzle", x), transformable("swizzle", y)};
  NVF_REQUIRE(std::ranges::none_of(plain, &IterDomain::isReduction), "swizzle: axis {} or {} of {} is a reduction", x,
              y, toString());
  if (type == SwizzleType::NoSwizzle) return this;
  const Domain swizzled = transform(OpKind::Swizzle, plain, {static_cast<int64_t>(type)});
  loop_[x] = swizzled[0];
  loop_[y] = swizzled[1];
  return this;
}

TensorView* TensorView::reorder(const std::unordered_map<int64_t, int64_t>& old2new) {
  fusion()->requireOwned("reorder", this);
  Domain reordered(loop_.size(), nullptr);
  Domain unmoved = loop_;
  for (const auto& [from, to] : old2new) {
    IterDomain*& source = unmoved[wrapAxis("reorder", from, nDims())];
    IterDomain*& place = reordered[wrapAxis("reorder", to, nDims())];
    NVF_REQUIRE(source && !place, "reorder: moving axis {} to {} repeats an axis or a position", from, to);
    std::swap(source, place);
  }
  for (IterDomain* id : unmoved) {
    if (id) *std::ranges::find(reordered, nullptr) = id;
  }
  const int64_t first_moved = std::ranges::mismatch(reordered, loop_).in1 - reordered.begin();
  NVF_REQUIRE(first_moved >= compute_at_, "reorder: axis {} of {} is inlined, so its loop is also a consumer's",
              first_moved, toString());
  loop_ = reordered;
  return this;
}

TensorView* TensorView::rFactor(const std::vector<int64_t>& axes) {
  fusion()->requireOwned("rFactor", this);
  const Expr* reduction = definition();
  NVF_REQUIRE(reduction && reduction->kind() == OpKind::Reduce, "rFactor: {} is not a reduction", toString());
  NVF_REQUIRE(!hasRoot(), "rFactor: {} is itself the result of rFactor", toString());
  std::unordered_set<const IterDomain*> factored;
  for (const int64_t position : axes) {
    const IterDomain* id = loop_[wrapAxis("rFactor", position, nDims())];
    NVF_REQUIRE(id->isReduction(), "rFactor: axis {} of {} is not a reduction", position, toString());
    factored.insert(id);
  }
  const auto reduced = std::ranges::count_if(loop_, &IterDomain::isReduction);
  NVF_REQUIRE(!factored.empty() && std::ssize(factored) < reduced,
              "rFactor: expected some but not all of the {} reduction axes of {}, but got {}", reduced, toString(),
              factored.size());

  // The producer takes over the transforms of the reduced axes, as its root-to-logical transforms.
  std::unordered_map<const Val*, IterDomain*> counterparts;
  const auto counterpart = [&](const Val* val) {
    const auto* id = val->as<IterDomain>();
    const bool left_for_consumer = id->isReduction() && !factored.contains(id) && std::ranges::count(loop_, id) != 0;
    IterDomain*& found = counterparts[id];
    if (!found) found = copy_axis(id, left_for_consumer ? IterType::Iteration : id->getIterType());
    return found;
  };
  const auto counterparts_of = [&](const auto& ids) {
    Domain copies;
    for (const Val* id : ids) copies.push_back(counterpart(id));
    return copies;
  };
  for (const Expr* transform : transformsBetween(logical_, loop_)) {
    const Domain in = counterparts_of(transform->inputs());
    const Domain out = counterparts_of(transform->outputs());
    fusion()->create<Expr>(transform->kind(), transform->opName(), std::vector<Val*>(in.begin(), in.end()),
                           std::vector<Val*>(out.begin(), out.end()), transform->attributes());
  }

  Domain partial_logical = counterparts_of(dims());
  Domain own_logical = dims();
  Domain own_loop;
  std::vector<int64_t> partial_axes;
  std::vector<int64_t> own_axes;
  for (IterDomain* id : loop_) {
    if (!id->isReduction()) {
      own_loop.push_back(id);
      continue;
    }
    if (factored.contains(id)) {
      partial_axes.push_back(std::ssize(partial_logical));
    } else {
      own_axes.push_back(std::ssize(own_logical));
      own_loop.push_back(own_logical.emplace_back(copy_axis(id, IterType::Reduction)));
    }
    partial_logical.push_back(counterpart(id));
  }
  auto* partial = fusion()->create<TensorView>(partial_logical, dtype(), counterparts_of(logical_));
  partial->loop_ = counterparts_of(loop_);
  fusion()->create<Expr>(OpKind::Reduce, reduction->opName(), reduction->inputs(), std::vector<Val*>{partial},
                         partial_axes);

  const bool had_allocation = hasAllocation();
  Domain own_allocation = getMaybeAllocationDomain();
  std::erase_if(own_allocation, [](const IterDomain* id) { return id->isReduction(); });
  own_allocation.insert(own_allocation.end(), own_logical.begin() + rank(), own_logical.end());
  logical_ = own_logical;
  loop_ = own_loop;
  setAllocationDomain(own_allocation, true);
  if (!had_allocation) allocation_.clear();
  fusion()->create<Expr>(OpKind::Reduce, partial->definition()->opName(), std::vector<Val*>{partial},
                         std::vector<Val*>{this}, own_axes);
  return partial;
}

}  // namespace nvfuser

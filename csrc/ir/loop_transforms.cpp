// The members of TensorView that change its loop domain.

#include <algorithm>
#include <unordered_set>

#include "ir/fusion.h"
#include "ir/require.h"
#include "ir/tensor_view.h"

namespace nvfuser {
namespace {

Val* extent_op(const char* op, Val* a, Val* b) {
  Fusion* fusion = a->fusion();
  Val* result = fusion->create<Val>(DataType::Int);
  fusion->create<Expr>(OpKind::Elementwise, op, std::vector{a, b}, std::vector{result});
  return result;
}

Val* extent_divided(Val* extent, int64_t factor) {
  Fusion* fusion = extent->fusion();
  return extent_op("div", extent_op("add", extent, fusion->create<Val>(factor - 1)), fusion->create<Val>(factor));
}

IterDomain* copy_axis(const IterDomain* id, IterType type) {
  auto* copy = id->fusion()->create<IterDomain>(id->extent(), type);
  copy->parallelize(id->getParallelType());
  return copy;
}

void require_serial(const char* op, const TensorView* tv, const IterDomain* id) {
  NVF_REQUIRE(id->getParallelType() == ParallelType::Serial, "{}: axis {} of {} is already parallelized", op,
              id->toString(), tv->toString());
}

}  // namespace

TensorView* TensorView::split(int64_t axis, int64_t factor, bool inner_split) {
  axis = wrapAxis("split", axis, nDims());
  NVF_REQUIRE(factor > 0 && factor < (int64_t{1} << 31), "split: expected a factor from 1 to 2^31, but got {}", factor);
  IterDomain* whole = loop_[axis];
  require_serial("split", this, whole);
  auto* outer = fusion()->create<IterDomain>(extent_divided(whole->extent(), factor), whole->getIterType());
  auto* inner = fusion()->create<IterDomain>(fusion()->create<Val>(factor), whole->getIterType());
  if (!inner_split) std::swap(outer, inner);
  fusion()->create<Expr>(OpKind::Split, "split", std::vector<Val*>{whole}, std::vector<Val*>{outer, inner},
                         std::vector<int64_t>{factor, inner_split});
  loop_[axis] = inner;
  loop_.insert(loop_.begin() + axis, outer);
  return this;
}

TensorView* TensorView::merge(int64_t axis_o, int64_t axis_i) {
  axis_o = wrapAxis("merge", axis_o, nDims());
  axis_i = wrapAxis("merge", axis_i, nDims());
  NVF_REQUIRE(axis_o != axis_i, "merge: expected two different axes, but got {} twice", axis_o);
  IterDomain* outer = loop_[axis_o];
  IterDomain* inner = loop_[axis_i];
  require_serial("merge", this, outer);
  require_serial("merge", this, inner);
  NVF_REQUIRE(outer->isReduction() == inner->isReduction(), "merge: only one of axes {} and {} of {} is a reduction",
              axis_o, axis_i, toString());
  auto* merged = fusion()->create<IterDomain>(extent_op("mul", outer->extent(), inner->extent()),
                                              (outer->isBroadcast() ? inner : outer)->getIterType());
  fusion()->create<Expr>(OpKind::Merge, "merge", std::vector<Val*>{outer, inner}, std::vector<Val*>{merged});
  loop_[std::min(axis_o, axis_i)] = merged;
  loop_.erase(loop_.begin() + std::max(axis_o, axis_i));
  return this;
}

TensorView* TensorView::reorder(const std::unordered_map<int64_t, int64_t>& old2new) {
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
  loop_ = reordered;
  return this;
}

TensorView* TensorView::rFactor(const std::vector<int64_t>& axes) {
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
  std::unordered_map<const Val*, IterDomain*> twins;
  const auto twin = [&](const Val* val) {
    const auto* id = val->as<IterDomain>();
    const bool left_for_consumer = id->isReduction() && !factored.contains(id) && std::ranges::count(loop_, id) != 0;
    IterDomain*& found = twins[id];
    if (!found) found = copy_axis(id, left_for_consumer ? IterType::Iteration : id->getIterType());
    return found;
  };
  const auto twins_of = [&](const auto& ids) {
    Domain copies;
    for (const Val* id : ids) copies.push_back(twin(id));
    return copies;
  };
  for (const Expr* transform : transformsBetween(logical_, loop_)) {
    const Domain in = twins_of(transform->inputs());
    const Domain out = twins_of(transform->outputs());
    fusion()->create<Expr>(transform->kind(), transform->opName(), std::vector<Val*>(in.begin(), in.end()),
                           std::vector<Val*>(out.begin(), out.end()), transform->attributes());
  }

  Domain partial_logical = twins_of(dims());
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
    partial_logical.push_back(twin(id));
  }
  auto* partial = fusion()->create<TensorView>(partial_logical, dtype(), twins_of(logical_));
  partial->loop_ = twins_of(loop_);
  fusion()->create<Expr>(OpKind::Reduce, reduction->opName(), reduction->inputs(), std::vector<Val*>{partial},
                         partial_axes);

  const TensorView finished(own_logical, dtype());
  logical_ = own_logical;
  loop_ = own_loop;
  allocation_.clear();
  contiguity_ = finished.contiguity_;
  fusion()->create<Expr>(OpKind::Reduce, reduction->opName(), std::vector<Val*>{partial}, std::vector<Val*>{this},
                         own_axes);
  return partial;
}

}  // namespace nvfuser

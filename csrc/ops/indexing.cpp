#include "ops/indexing.h"

#include <algorithm>

#include "ops/alias.h"
#include "ops/arith.h"
#include "ops/building.h"

namespace nvfuser {
namespace {

int64_t checked_axis(std::string_view op, TensorView* x, TensorView* index, int64_t axis) {
  require_values(op, {x, index});
  NVF_REQUIRE(kindOf(index->dtype()) == TypeKind::Integer, "{}: the index must hold integers, but got {}", op,
              index->dtype());
  return wrapAxis(op, axis, std::max<int64_t>(x->rank(), 1));
}

/// As in torch, an operand of rank 0 is indexed as a vector of one element.
TensorView* at_least_vector(TensorView* x) { return x->rank() == 0 ? broadcast(x, {true}) : x; }

TensorView* define_gather(std::string_view op, TensorView* x, int64_t axis, TensorView* index) {
  NVF_REQUIRE(index->rank() == x->rank(), "{}: expected an index of the operand's rank {}, but got rank {}", op,
              x->rank(), index->rank());
  if (x->rank() == 0) return squeeze(define_gather(op, at_least_vector(x), 0, at_least_vector(index)), {0});
  Domain axes;
  for (const IterDomain* id : index->dims()) axes.push_back(axis_of_extent(id->extent()));
  return define(OpKind::Gather, op, {x, maybeCastOp(DataType::Int, index)}, axes, x->dtype(), {axis});
}

TensorView* define_scatter(std::string_view row, TensorView* x, int64_t axis, TensorView* index, Val* src) {
  const std::string_view op = row == "scatter" ? row : "scatter_add";
  axis = checked_axis(op, x, index, axis);
  require_values(op, {src});
  const auto* tensor = dynamic_cast<const TensorView*>(src);
  NVF_REQUIRE(index->rank() == x->rank() && (!tensor || tensor->rank() == x->rank()),
              "{}: expected an index and src of the operand's rank {}, but got {} and {}", op, x->rank(),
              index->toString(), src->toString());
  NVF_REQUIRE(!tensor || tensor->dtype() == x->dtype(), "{}: expected src of the operand's dtype {}, but got {}", op,
              x->dtype(), src->dtype());
  if (x->rank() == 0) {
    Val* source = tensor ? at_least_vector(src->as<TensorView>()) : src;
    return squeeze(define_scatter(row, at_least_vector(x), 0, at_least_vector(index), source), {0});
  }
  Domain axes;
  for (const IterDomain* id : x->dims()) axes.push_back(axis_of_extent(id->extent()));
  return define(OpKind::Scatter, row, {x, maybeCastOp(DataType::Int, index), maybeCastOp(x->dtype(), src)}, axes,
                x->dtype(), {axis});
}

}  // namespace

TensorView* gather(TensorView* x, int64_t axis, TensorView* index) {
  return define_gather("gather", x, checked_axis("gather", x, index, axis), index);
}

TensorView* takeAlongAxis(TensorView* x, TensorView* index, int64_t axis) {
  constexpr std::string_view op = "take_along_axis";
  axis = checked_axis(op, x, index, axis);
  NVF_REQUIRE(index->rank() == x->rank(), "{}: expected an index of the operand's rank {}, but got rank {}", op,
              x->rank(), index->rank());
  if (x->rank() == 0) return squeeze(takeAlongAxis(at_least_vector(x), at_least_vector(index), 0), {0});
  std::vector<Val*> x_sizes = shape(x);
  std::vector<Val*> index_sizes = shape(index);
  for (int64_t other = 0; other < x->rank(); ++other) {
    if (other == axis) continue;
    Val*& own = x_sizes[other];
    Val*& asked = index_sizes[other];
    if (own->constantInt() == 1) {
      own = asked;
    } else if (own->constantInt() || asked->constantInt() == 1) {
      asked = own;
    } else {
      own = asked = where(eq(own, literal(1)), asked, own);
    }
  }
  index = maybeCastOp(DataType::Int, index)->as<TensorView>();
  TensorView* wrapped = where(lt(index, literal(0)), add(index, x_sizes[axis]), index);
  return define_gather(op, expand(x, x_sizes), axis, expand(wrapped, index_sizes));
}

TensorView* select(TensorView* x, int64_t axis, Val* position) {
  require_values("select", {x});
  require_integers("select", "index", {position});
  axis = wrapAxis("select", axis, x->rank());
  Domain axes = axes_like(x->dims());
  axes.erase(axes.begin() + axis);
  return define(OpKind::Select, "select", {x, position}, axes, x->dtype(), {axis});
}

TensorView* scatter(TensorView* x, int64_t axis, TensorView* index, Val* src) {
  return define_scatter("scatter", x, axis, index, src);
}

TensorView* scatterAdd(TensorView* x, int64_t axis, TensorView* index, Val* src, bool is_reproducible) {
  require_values("scatter_add", {x});
  NVF_REQUIRE(kindOf(x->dtype()) != TypeKind::Complex,
              "scatter_add: expected a real operand, but got {}; add its real and imaginary parts separately",
              x->dtype());
  return define_scatter(is_reproducible ? "reproducible_scatter_add" : "scatter_add", x, axis, index, src);
}

TensorView* indexSelect(TensorView* x, int64_t axis, TensorView* index) {
  axis = checked_axis("index_select", x, index, axis);
  NVF_REQUIRE(index->rank() <= 1, "index_select: expected an index of rank 0 or 1, but got rank {}", index->rank());
  if (x->rank() == 0) return squeeze(indexSelect(at_least_vector(x), 0, index), {0});
  index = at_least_vector(index);
  std::vector<Val*> sizes = shape(x);
  sizes[axis] = size(index, 0);
  return define_gather("index_select", x, axis, broadcast_in_dim(index, sizes, {axis}));
}

}  // namespace nvfuser

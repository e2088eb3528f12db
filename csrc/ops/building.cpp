#include "ops/building.h"

#include <algorithm>

#include "ops/arith.h"
#include "ops/structural_table.h"
#include "support/arithmetic.h"

namespace nvfuser {
namespace {

/// The extent that a size was asked of, if it was.
const Val* origin_of(const Val* size) {
  while (size->definition() && size->definition()->kind() == OpKind::Size) {
    const Expr& query = *size->definition();
    size = query.input(0)->as<TensorView>()->dims()[query.attribute(0)]->extent();
  }
  return size;
}

}  // namespace

IterDomain* axis_like(const IterDomain* id) { return IrBuilder::create<IterDomain>(id->extent(), id->getIterType()); }

Domain axes_like(const Domain& domain) {
  Domain axes;
  for (const IterDomain* id : domain) axes.push_back(axis_like(id));
  return axes;
}

IterDomain* axis_of_extent(Val* extent) {
  const std::optional<int64_t> size = extent->constantInt();
  if (size == 1) return broadcast_axis();
  return IrBuilder::create<IterDomain>(extent, size ? IterType::Iteration : IterType::Symbolic);
}

Domain new_axes(std::string_view op, const std::vector<Val*>& sizes) {
  require_integers(op, "the shape", sizes);
  Domain axes;
  for (Val* size : sizes) {
    NVF_REQUIRE(size->constantInt().value_or(0) >= 0, "{}: sizes must not be negative, but got {}", op,
                size->toString());
    axes.push_back(axis_of_extent(size));
  }
  return axes;
}

bool is_extent_of(const Val* size, const IterDomain* id) {
  if (size->constantInt()) return size->constantInt() == id->extent()->constantInt();
  return origin_of(size) == origin_of(id->extent());
}

TensorView* define(OpKind kind, std::string_view op, std::vector<Val*> inputs, Domain axes, DataType dtype,
                   std::vector<int64_t> attributes, Domain root) {
  NVF_REQUIRE(axes.size() <= kMaxRank, "{}: tensors have at most {} axes, but the result would have {}", op, kMaxRank,
              axes.size());
  NVF_ENSURE(kind == OpKind::Elementwise || kind == OpKind::Reduce || kind == OpKind::Scan ||
             is_structural_op(kind, op));
  auto* result = IrBuilder::create<TensorView>(std::move(axes), dtype, std::move(root));
  IrBuilder::create<Expr>(kind, std::string(op), std::move(inputs), std::vector<Val*>{result}, std::move(attributes));
  return result;
}

void require_values(std::string_view op, const std::vector<Val*>& values) {
  for (const Val* value : values) {
    IrBuilder::activeFusion().requireOwned(op, value);
    NVF_REQUIRE(!value->isA<IterDomain>(), "{}: expected a tensor or a scalar, but got an axis", op);
  }
}

void require_scalar(std::string_view op, std::string_view argument, const Val* value) {
  IrBuilder::activeFusion().requireOwned(op, value);
  NVF_REQUIRE(!value->isA<TensorView>() && !value->isA<IterDomain>(), "{}: {} must be a scalar, but got {}", op,
              argument, value->toString());
}

void require_integers(std::string_view op, std::string_view argument, const std::vector<Val*>& values) {
  for (const Val* value : values) {
    require_scalar(op, argument, value);
    NVF_REQUIRE(kindOf(value->dtype()) == TypeKind::Integer, "{}: {} must hold integers, but got the {} {}", op,
                argument, value->dtype(), value->toString());
  }
}

std::vector<Val*> as_sizes(std::string_view op, std::string_view argument, std::vector<Val*> values) {
  for (Val*& value : values) {
    require_scalar(op, argument, value);
    if (kindOf(value->dtype()) != TypeKind::Floating) continue;
    if (!value->value()) {
      value = castOp(DataType::Int, elementwise("whole_size", {value}));
    } else if (const std::optional<int64_t> whole = as_whole(std::get<double>(*value->value()))) {
      value = literal(*whole);
    }
  }
  require_integers(op, argument, values);
  return values;
}

std::vector<int64_t> require_distinct_axes(std::string_view op, std::vector<int64_t> axes, int64_t rank) {
  for (int64_t& axis : axes) axis = wrapAxis(op, axis, rank);
  std::ranges::sort(axes);
  const auto repeated = std::ranges::adjacent_find(axes);
  NVF_REQUIRE(repeated == axes.end(), "{}: axis {} is given twice", op, *repeated);
  return axes;
}

std::vector<Val*> joined(std::vector<Val*> front, const std::vector<Val*>& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

}  // namespace nvfuser

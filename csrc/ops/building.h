#pragma once

// What the op builders have in common.

#include "ir/fusion_guard.h"
#include "support/require.h"

namespace nvfuser {

constexpr size_t kMaxRank = 32;

inline Val* literal(int64_t value) { return IrBuilder::create<Val>(value); }
inline Val* unknown_extent() { return IrBuilder::create<Val>(DataType::Int); }
inline IterDomain* broadcast_axis() { return IrBuilder::create<IterDomain>(literal(1), IterType::Broadcast); }
IterDomain* axis_like(const IterDomain* id);
Domain axes_like(const Domain& domain);
/// A broadcast axis if `extent` is 1, or may turn out to be.
IterDomain* axis_of_extent(Val* extent);
Domain new_axes(std::string_view op, const std::vector<Val*>& sizes);
/// Whether a size that an op was given is known to be the extent of this axis.
bool is_extent_of(const Val* size, const IterDomain* id);

/// Adds an expression with one tensor as its result.
TensorView* define(OpKind kind, std::string_view op, std::vector<Val*> inputs, Domain axes, DataType dtype,
                   std::vector<int64_t> attributes = {}, Domain root = {});

/// Each checks an argument of `op`, which must belong to the active fusion.
void require_values(std::string_view op, const std::vector<Val*>& values);
void require_scalar(std::string_view op, std::string_view argument, const Val* value);
void require_integers(std::string_view op, std::string_view argument, const std::vector<Val*>& values);
/// The values as integers. A floating one must be whole, which is checked at run time unless it is a constant.
std::vector<Val*> as_sizes(std::string_view op, std::string_view argument, std::vector<Val*> values);
/// Returns them wrapped and sorted.
std::vector<int64_t> require_distinct_axes(std::string_view op, std::vector<int64_t> axes, int64_t rank);

std::vector<Val*> joined(std::vector<Val*> front, const std::vector<Val*>& back);

}  // namespace nvfuser

#include "ops/reduction_table.h"

#include <algorithm>
#include <limits>

#include "support/require.h"

namespace nvfuser {
namespace {

using enum Identity;
using enum Trait;

constexpr ReductionOp kReductions[] = {
#define NVF_REDUCTION(reduction, scan, ...) {.name = #reduction, .scan_name = #scan, __VA_ARGS__},
#include "ops/reductions.def"
#undef NVF_REDUCTION
    {.name = "block_amax",
     .combiner_name = "larger_magnitude",
     .torch_formula = "x.abs().where(x == x, 0).amax(axes)",
     .traits = WithinVector},
    {.name = "pack", .combiner_name = "bitwise_or", .traits = WithinVector},
};

const ReductionOp& find(std::string_view name, std::string_view ReductionOp::* field, const char* what) {
  const ReductionOp* found = std::ranges::find(kReductions, name, field);
  NVF_REQUIRE(found != std::end(kReductions) && !name.empty(), "there is no {} named '{}'", what, name);
  return *found;
}

PolymorphicValue extreme_of(DataType dtype, bool largest) {
  if (kindOf(dtype) == TypeKind::Boolean) return largest;
  if (kindOf(dtype) == TypeKind::Floating) return (largest ? 1 : -1) * std::numeric_limits<double>::infinity();
  if (dtype == DataType::Byte || dtype == DataType::UInt64) return convertValue(int64_t{largest ? -1 : 0}, dtype);
  const int64_t highest = std::numeric_limits<int64_t>::max() >> (64 - 8 * dataTypeSize(dtype));
  return largest ? highest : -highest - 1;
}

}  // namespace

PolymorphicValue ReductionOp::identity_in(DataType dtype) const {
  if (identity == Zero || identity == One) return convertValue(int64_t{identity == One}, dtype);
  return extreme_of(dtype, identity == Highest);
}

std::span<const ReductionOp> reduction_ops() { return kReductions; }

const ReductionOp& reduction_named(std::string_view name) { return find(name, &ReductionOp::name, "reduction"); }

const ReductionOp& scan_named(std::string_view name) { return find(name, &ReductionOp::scan_name, "scan"); }

}  // namespace nvfuser

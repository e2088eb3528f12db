#include "ops/structural_table.h"

#include <algorithm>

#include "ops/reduction_table.h"

namespace nvfuser {
namespace {

using enum Trait;

constexpr StructuralOp kStructuralOps[] = {
    {"broadcast", OpKind::Broadcast, Moves | View},
    {"broadcast_in_dim", OpKind::Expand, Moves | View},
    {"expand", OpKind::Expand, Moves | View},
    {"expand_as", OpKind::Expand, Moves | View},
    {"permute", OpKind::Permute, Moves | View},
    {"reshape", OpKind::Reshape, Moves | View},
    {"select", OpKind::Select, Moves | View},
    {"slice", OpKind::Slice, Moves | View},
    {"squeeze", OpKind::Squeeze, Moves | View},
    {"cat", OpKind::Cat, Moves},
    {"pad", OpKind::Pad, Moves},
    {"full", OpKind::Full, Moves},
    {"gather", OpKind::Gather, Moves | Indexed},
    {"index_select", OpKind::Gather, Moves | Indexed},
    {"take_along_axis", OpKind::Gather, Moves | Indexed},
    {"scatter", OpKind::Scatter, Moves | Indexed},
    {"scatter_add", OpKind::Scatter, Indexed | PassesError},
    {"reproducible_scatter_add", OpKind::Scatter, Indexed | PassesError},
    {"tile_scales", OpKind::TileScales, Exact | PassesError},
    {"cast", OpKind::Cast, PassesError},
    {"iota", OpKind::Iota, Exact},
    {"size", OpKind::Size, Exact},
    {"random_normal", OpKind::Random, Random},
    {"random_uniform", OpKind::Random, Random},
};

}  // namespace

bool is_structural_op(OpKind kind, std::string_view name) {
  return std::ranges::any_of(kStructuralOps,
                             [&](const StructuralOp& op) { return op.kind == kind && op.name == name; });
}

std::vector<std::string_view> names_with(Trait any) {
  std::vector<std::string_view> names;
  for (const ElementwiseOp& op : all_elementwise_ops()) {
    if (op.has(any)) names.push_back(op.name);
  }
  for (const ReductionOp& op : reduction_ops()) {
    if (op.has(any)) names.insert(names.end(), {op.name, op.scan_name});
  }
  for (const StructuralOp& op : kStructuralOps) {
    if (has_any(op.traits, any)) names.push_back(op.name);
  }
  return names;
}

}  // namespace nvfuser

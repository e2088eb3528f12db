#include "ir/packing.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "support/require.h"

namespace nvfuser {
namespace {

/// For each axis of the result, which axis of the first operand it is, or -1. It is empty if the op does not keep axes.
std::vector<int64_t> kept_axes(const Expr& expr) {
  if (!isPacked(*expr.input(0))) return {};
  std::vector<int64_t> axes(expr.input(0)->as<TensorView>()->rank());
  std::iota(axes.begin(), axes.end(), 0);
  const std::vector<int64_t>& attributes = expr.attributes();
  switch (expr.kind()) {
    case OpKind::Permute:
      return attributes;
    case OpKind::Squeeze:
    case OpKind::Select:
      std::erase_if(axes, [&](int64_t axis) { return std::ranges::count(attributes, axis) != 0; });
      return axes;
    case OpKind::Broadcast:
      for (int64_t axis = 0; axis < std::ssize(attributes); ++axis) {
        if (attributes[axis]) axes.insert(axes.begin() + axis, -1);
      }
      return axes;
    case OpKind::Expand:
      axes.insert(axes.begin(), expr.output(0)->as<TensorView>()->rank() - axes.size(), -1);
      return axes;
    case OpKind::Elementwise:
    case OpKind::Slice:
    case OpKind::Pad:
    case OpKind::Cat:
    case OpKind::Gather:
    case OpKind::Scatter:
      return axes;
    default:
      return {};
  }
}

bool has_pairs(const IterDomain* id) { return id->extent()->constantInt() != 1; }

/// Returns -1 if there is none.
int64_t innermost_of(const TensorView& tensor) {
  const Domain dims = tensor.dims();
  const std::vector<int64_t> order = tensor.memoryOrder();
  for (const int64_t axis : order | std::views::reverse) {
    // An input's expanded axis has one element in memory.
    if (has_pairs(dims[axis]) && !(tensor.isFusionInput() && dims[axis]->isBroadcast())) return axis;
  }
  return -1;
}

}  // namespace

int64_t packedAxis(const TensorView& tensor) {
  std::vector<std::pair<const TensorView*, std::vector<int64_t>>> chain;
  const TensorView* source = &tensor;
  while (source->definition() && !source->hasAllocation()) {
    std::vector<int64_t> axes = kept_axes(*source->definition());
    if (axes.empty()) break;
    chain.emplace_back(source, std::move(axes));
    source = source->definition()->input(0)->as<TensorView>();
  }
  int64_t axis = innermost_of(*source);
  for (const auto& [result, axes] : chain | std::views::reverse) {
    const auto kept = axis < 0 ? axes.end() : std::ranges::find(axes, axis);
    axis = kept - axes.begin();
    if (kept == axes.end() || !has_pairs(result->dims()[axis])) axis = innermost_of(*result);
  }
  NVF_REQUIRE(axis >= 0, "{} has no axis along which two Float4 elements could share a byte", tensor.toString());
  return axis;
}

}  // namespace nvfuser

#include "ops/alias.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "ops/arith.h"
#include "ops/building.h"
#include "ops/tensor_view_builder.h"

namespace nvfuser {
namespace {

IterDomain* expanded_axis(std::string_view op, size_t position, IterDomain* id, Val* size) {
  const std::optional<int64_t> from = id->extent()->constantInt();
  const std::optional<int64_t> to = size->constantInt();
  if (to == -1) return axis_like(id);
  NVF_REQUIRE(to.value_or(0) >= 0, "{}: expected a size of -1 or more for axis {}, but got {}", op, position, *to);
  NVF_REQUIRE(!from || !to || from == 1 || from == to, "{}: axis {} has size {}, so it cannot be expanded to {}", op,
              position, *from, *to);
  if (id->isBroadcast()) return IrBuilder::create<IterDomain>(size, IterType::Broadcast);
  return from ? axis_like(id) : IrBuilder::create<IterDomain>(size, to == 1 ? IterType::Broadcast : id->getIterType());
}

TensorView* expand_for(std::string_view op, TensorView* x, const std::vector<Val*>& given_sizes) {
  require_values(op, {x});
  const std::vector<Val*> sizes = as_sizes(op, "shape", given_sizes);
  NVF_REQUIRE(std::ssize(sizes) >= x->rank(), "{}: expected at least {} sizes, but got {}", op, x->rank(),
              sizes.size());
  Domain axes = x->dims();
  while (axes.size() < sizes.size()) axes.insert(axes.begin(), broadcast_axis());
  for (size_t i = 0; i < axes.size(); ++i) axes[i] = expanded_axis(op, i, axes[i], sizes[i]);
  return define(OpKind::Expand, op, joined({x}, sizes), axes, x->dtype());
}

bool takes_whole_axis(const IterDomain* id, const Val* start, const Val* stop, const Val* step) {
  const int64_t length = id->extent()->constantInt().value_or(std::numeric_limits<int64_t>::max());
  return start->constantInt() == 0 && step->constantInt() == 1 &&
         (is_extent_of(stop, id) || stop->constantInt().value_or(-1) >= length);
}

}  // namespace

Val* size(TensorView* x, int64_t axis) {
  require_values("size", {x});
  axis = wrapAxis("size", axis, x->rank());
  if (Val* extent = x->dims()[axis]->extent(); extent->constantInt()) return extent;
  Val* result = unknown_extent();
  IrBuilder::create<Expr>(OpKind::Size, "size", std::vector<Val*>{x}, std::vector{result}, std::vector{axis});
  return result;
}

std::vector<Val*> shape(TensorView* x) {
  require_values("shape", {x});
  std::vector<Val*> sizes(x->rank());
  for (int64_t axis = 0; axis < x->rank(); ++axis) sizes[axis] = size(x, axis);
  return sizes;
}

TensorView* broadcast(TensorView* x, const std::vector<bool>& is_broadcast_dim) {
  require_values("broadcast", {x});
  const auto kept = std::count(is_broadcast_dim.begin(), is_broadcast_dim.end(), false);
  NVF_REQUIRE(kept == x->rank(), "broadcast: expected one False for each of the operand's {} axes, but got {}",
              x->rank(), kept);
  const Domain dims = x->dims();
  Domain axes;
  for (size_t next = 0; const bool is_new : is_broadcast_dim) {
    axes.push_back(is_new ? broadcast_axis() : axis_like(dims[next++]));
  }
  return define(OpKind::Broadcast, "broadcast", {x}, axes, x->dtype(),
                {is_broadcast_dim.begin(), is_broadcast_dim.end()});
}

TensorView* expand(TensorView* x, const std::vector<Val*>& sizes) { return expand_for("expand", x, sizes); }

TensorView* expand_as(TensorView* x, TensorView* other) {
  require_values("expand_as", {x, other});
  return expand_for("expand_as", x, shape(other));
}

TensorView* broadcast_in_dim(TensorView* x, const std::vector<Val*>& sizes,
                             const std::vector<int64_t>& broadcast_dims) {
  constexpr std::string_view op = "broadcast_in_dim";
  require_values(op, {x});
  NVF_REQUIRE(std::ssize(broadcast_dims) == x->rank(),
              "{}: expected one entry of broadcast_dims for each of the operand's {} axes, but got {}", op, x->rank(),
              broadcast_dims);
  std::vector<bool> is_new(sizes.size(), true);
  for (const int64_t axis : require_distinct_axes(op, broadcast_dims, std::ssize(sizes))) is_new[axis] = false;
  return expand_for(op, broadcast(x, is_new), sizes);
}

TensorView* permute(TensorView* x, const std::vector<int64_t>& new2old) {
  require_values("permute", {x});
  NVF_REQUIRE(std::ssize(new2old) == x->rank(), "permute: expected {} axes, but got {}", x->rank(), new2old);
  require_distinct_axes("permute", new2old, x->rank());
  const Domain root = axes_like(x->dims());
  Domain axes;
  std::vector<int64_t> order;
  for (const int64_t axis : new2old) axes.push_back(root[order.emplace_back(wrapAxis("permute", axis, x->rank()))]);
  return define(OpKind::Permute, "permute", {x}, axes, x->dtype(), order, root);
}

TensorView* transpose(TensorView* x, int64_t a, int64_t b) {
  require_values("transpose", {x});
  std::vector<int64_t> order(x->rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[wrapAxis("transpose", a, x->rank())], order[wrapAxis("transpose", b, x->rank())]);
  return permute(x, order);
}

TensorView* transpose(TensorView* x) {
  require_values("transpose", {x});
  NVF_REQUIRE(x->rank() <= 2, "transpose: expected two axes to swap, for a tensor of rank {}", x->rank());
  return x->rank() == 2 ? transpose(x, 0, 1) : set(x);
}

TensorView* unsqueeze(TensorView* x, int64_t axis) {
  require_values("unsqueeze", {x});
  std::vector<bool> is_new(x->rank() + 1);
  is_new[wrapAxis("unsqueeze", axis, x->rank() + 1)] = true;
  return broadcast(x, is_new);
}

TensorView* squeeze(TensorView* x, const std::vector<int64_t>& axes, bool squeeze_expanded) {
  require_values("squeeze", {x});
  std::vector<int64_t> dropped = require_distinct_axes("squeeze", axes, std::max<int64_t>(x->rank(), 1));
  if (x->rank() == 0) dropped.clear();
  if (squeeze_expanded) {
    std::vector<Slice> first_of_expanded;
    for (int64_t axis = 0; const IterDomain* id : x->dims()) {
      const bool shrinks = id->isExpanded() && std::ranges::count(dropped, axis) != 0;
      first_of_expanded.push_back({literal(0), shrinks ? literal(1) : size(x, axis), literal(1)});
      ++axis;
    }
    x = slice(x, first_of_expanded);
  }
  Domain kept;
  for (int64_t axis = 0; const IterDomain* id : x->dims()) {
    if (std::ranges::count(dropped, axis) == 0) {
      kept.push_back(axis_like(id));
    } else {
      NVF_REQUIRE(id->extent()->constantInt().value_or(1) == 1, "squeeze: expected size 1 on axis {}, but got {}{}",
                  axis, id->extent()->toString(),
                  id->isExpanded() ? "; squeeze_expanded=True drops an expanded axis" : "");
    }
    ++axis;
  }
  return define(OpKind::Squeeze, "squeeze", {x}, kept, x->dtype(), dropped);
}

TensorView* slice(TensorView* x, const std::vector<Slice>& ranges, bool manual_normalization) {
  require_values("slice", {x});
  NVF_REQUIRE(std::ssize(ranges) == x->rank(), "slice: expected a range for each of {} axes, but got {}", x->rank(),
              ranges.size());
  std::vector<Val*> inputs(1 + 3 * ranges.size(), x);
  const Domain dims = x->dims();
  Domain root;
  Domain axes;
  for (size_t axis = 0; auto [start, stop, step] : ranges) {
    if (!start) start = literal(0);
    if (!stop) stop = size(x, static_cast<int64_t>(axis));
    if (!step) step = literal(1);
    for (Val** bound : {&start, &stop, &step}) *bound = as_sizes("slice", "the bounds and strides", {*bound})[0];
    NVF_REQUIRE(step->constantInt().value_or(1) > 0, "slice: expected a positive stride on axis {}, but got {}", axis,
                step->toString());
    inputs[1 + axis] = start;
    inputs[1 + ranges.size() + axis] = stop;
    inputs[1 + 2 * ranges.size() + axis] = step;
    const int64_t first = start->constantInt().value_or(0);
    const int64_t last = stop->constantInt().value_or(first);
    NVF_REQUIRE(first >= 0, "slice: a constant start must not be negative, but got {} on axis {}", first, axis);
    NVF_REQUIRE(!start->constantInt() || last >= first, "slice: the end {} is below the start {} on axis {}", last,
                first, axis);
    const IterDomain* id = dims[axis++];
    if (takes_whole_axis(id, start, stop, step)) {
      axes.push_back(root.emplace_back(axis_of_extent(id->extent())));
      continue;
    }
    root.push_back(axis_like(id));
    const std::optional<int64_t> whole = id->extent()->constantInt();
    if (whole && start->constantInt() && stop->constantInt() && step->constantInt()) {
      const int64_t span = std::min(last, *whole) - std::min(first, *whole);
      axes.push_back(axis_of_extent(literal(span == 0 ? 0 : 1 + (span - 1) / *step->constantInt())));
    } else {
      axes.push_back(axis_of_extent(unknown_extent()));
    }
  }
  return define(OpKind::Slice, "slice", inputs, axes, x->dtype(), {manual_normalization}, root);
}

TensorView* slice(TensorView* x, const std::vector<int64_t>& starts, const std::vector<int64_t>& stops) {
  NVF_REQUIRE(starts.size() == stops.size(), "slice: expected as many starts as stops, but got {} and {}", starts,
              stops);
  std::vector<Slice> ranges;
  for (size_t axis = 0; axis < starts.size(); ++axis) ranges.push_back({literal(starts[axis]), literal(stops[axis])});
  return slice(x, ranges);
}

TensorView* pad(TensorView* x, const std::vector<Val*>& widths, Val* value) {
  require_values("pad", {x});
  const std::vector<Val*> pad_widths = as_sizes("pad", "pad_widths", widths);
  NVF_REQUIRE(pad_widths.size() % 2 == 0 && std::ssize(pad_widths) <= 2 * x->rank(),
              "pad: expected pairs of widths for up to {} axes, but got {} widths", x->rank(), pad_widths.size());
  if (!value) value = IrBuilder::create<Val>(false);
  require_scalar("pad", "value", value);
  NVF_REQUIRE(kindOf(value->dtype()) <= kindOf(x->dtype()), "pad: a tensor of dtype {} cannot hold the {} value {}",
              x->dtype(), value->dtype(), value->toString());
  const Domain root = axes_like(x->dims());
  Domain axes = root;
  for (size_t pair = 0; pair < pad_widths.size() / 2; ++pair) {
    IterDomain*& id = axes[axes.size() - 1 - pair];
    const auto before = pad_widths[2 * pair]->constantInt();
    const auto after = pad_widths[2 * pair + 1]->constantInt();
    if (before == 0 && after == 0) continue;
    const std::optional<int64_t> whole = id->extent()->constantInt();
    const bool is_known = whole && before && after && *whole + *before + *after >= 0;
    id = axis_of_extent(is_known ? literal(*whole + *before + *after) : unknown_extent());
  }
  return define(OpKind::Pad, "pad", joined({x, maybeCastOp(x->dtype(), value)}, pad_widths), axes, x->dtype(), {},
                root);
}

TensorView* cat(const std::vector<TensorView*>& pieces, int64_t axis) {
  NVF_REQUIRE(!pieces.empty(), "cat: expected at least one tensor, but got none");
  const std::vector<Val*> inputs(pieces.begin(), pieces.end());
  require_values("cat", inputs);
  const TensorView* first = pieces.front();
  axis = wrapAxis("cat", axis, first->rank());
  std::optional<int64_t> total = 0;
  for (const TensorView* piece : pieces) {
    NVF_REQUIRE(piece->rank() == first->rank() && piece->dtype() == first->dtype(),
                "cat: expected tensors of one rank and dtype, but got rank {} {} and rank {} {}", first->rank(),
                first->dtype(), piece->rank(), piece->dtype());
    const std::optional<int64_t> length = piece->dims()[axis]->extent()->constantInt();
    total = total && length ? std::optional(*total + *length) : std::nullopt;
  }
  Domain axes;
  for (const IterDomain* id : first->dims()) axes.push_back(axis_of_extent(id->extent()));
  axes[axis] = axis_of_extent(total ? literal(*total) : unknown_extent());
  return define(OpKind::Cat, "cat", inputs, axes, first->dtype(), {axis});
}

TensorView* stride_order(TensorView* x, const std::vector<int64_t>& order) {
  require_values("stride_order", {x});
  TensorView* copy = set(x);
  if (!order.empty()) copy->setAllocationDomain(inMemoryOrder("stride_order", copy->getLogicalDomain(), order), true);
  return copy;
}

}  // namespace nvfuser

// A reshape, and the splits and merges that lead from its root domain to its logical one.

#include <algorithm>
#include <ranges>

#include "ops/alias.h"
#include "ops/arith.h"
#include "ops/building.h"
#include "ops/factories.h"

namespace nvfuser {
namespace {

using Sizes = std::vector<int64_t>;

std::optional<int64_t> constant_product(const std::vector<Val*>& sizes) {
  int64_t total = 1;
  for (const Val* size : sizes) {
    const std::optional<int64_t> value = size->constantInt();
    if (!value || __builtin_mul_overflow(total, *value, &total)) return std::nullopt;
  }
  return total;
}

std::vector<Val*> literals(const std::vector<int64_t>& numbers) {
  std::vector<Val*> values;
  for (const int64_t number : numbers) values.push_back(literal(number));
  return values;
}

/// Returns nothing unless all are constants whose product can be counted.
std::optional<Sizes> constants(const std::vector<Val*>& values) {
  if (!constant_product(values)) return std::nullopt;
  Sizes numbers;
  for (const Val* value : values) numbers.push_back(value->constantInt().value_or(0));
  return numbers;
}

std::vector<Val*> extents_of(const Domain& axes) {
  std::vector<Val*> extents;
  for (const IterDomain* id : axes) extents.push_back(id->extent());
  return extents;
}

/// Fills in a size of -1. Returns nothing unless the result holds the elements of `from`.
std::optional<Sizes> fitted_sizes(const Sizes& from, Sizes to) {
  const auto count = [](const Sizes& sizes) {
    std::optional<int64_t> total = 1;
    for (const int64_t size : sizes) {
      if (total && (size < 0 || __builtin_mul_overflow(*total, size, &*total))) total.reset();
    }
    return total;
  };
  const std::optional<int64_t> elements = count(from);
  if (const auto inferred = std::ranges::find(to, -1); elements && inferred != to.end()) {
    *inferred = 1;
    const int64_t others = count(to).value_or(0);
    *inferred = others > 0 ? *elements / others : -1;
  }
  return elements && count(to) == elements ? std::optional(to) : std::nullopt;
}

/// How one shape becomes another of as many elements, none of them empty.
struct Recipe {
  enum class Step : uint8_t {
    Take,   // the next axis of the operand becomes the current one
    Merge,  // the current axis is joined with the next one of the operand
    Split,  // the next axis of the result is split off the current one
    Keep,   // the current axis is the next one of the result
  };

  /// The operand's axes of size 1 that go first, and the result's that come last.
  std::vector<int64_t> squeezed;
  std::vector<bool> is_new;
  std::vector<Step> steps;

  bool transforms() const {
    return std::ranges::any_of(steps, [](Step step) { return step == Step::Merge || step == Step::Split; });
  }
};

/// Works from left to right. Only an axis that is declared a broadcast can stay as one.
Recipe recipe_for(const Domain& dims, const Sizes& from, const Sizes& to) {
  using enum Recipe::Step;
  Recipe recipe;
  int64_t next = 0;
  const auto take = [&](Recipe::Step step) {
    while (from[next] == 1) recipe.squeezed.push_back(next++);
    recipe.steps.push_back(step);
    return from[next++];
  };
  // It is 1 between the operand's axes.
  int64_t current = 1;
  for (const int64_t wanted : to) {
    const bool meets_unit = current == 1 && next < std::ssize(from) && from[next] == 1 && dims[next]->isBroadcast();
    recipe.is_new.push_back(wanted == 1 && !meets_unit);
    if (recipe.is_new.back()) continue;
    if (wanted == 1) {
      ++next;
      recipe.steps.push_back(Take);
    } else if (current == 1) {
      current = take(Take);
    }
    while (current % wanted != 0) current *= take(Merge);
    current /= wanted;
    recipe.steps.push_back(current == 1 ? Keep : Split);
  }
  while (next < std::ssize(from)) recipe.squeezed.push_back(next++);
  return recipe;
}

TensorView* transformed(TensorView* x, const Sizes& from, const Sizes& to, const std::vector<Recipe::Step>& steps) {
  Domain root;
  Domain axes;
  IterDomain* current = nullptr;
  int64_t size = 1;
  const auto sized = [](int64_t extent) { return axis_of_extent(literal(extent)); };
  for (const Recipe::Step step : steps) {
    if (step == Recipe::Step::Keep) {
      axes.push_back(current);
    } else if (step == Recipe::Step::Split) {
      const int64_t factor = to[axes.size()];
      const std::vector<Val*> parts = {axes.emplace_back(sized(factor)), sized(size /= factor)};
      IrBuilder::create<Expr>(OpKind::Split, "split", std::vector<Val*>{current}, parts, Sizes{factor, false});
      current = parts[1]->as<IterDomain>();
    } else {
      const int64_t own = from[root.size()];
      IterDomain* taken = root.emplace_back(sized(own));
      if (step == Recipe::Step::Take) {
        current = taken;
        size = own;
        continue;
      }
      const std::vector<Val*> parts = {current, taken};
      current = sized(size *= own);
      IrBuilder::create<Expr>(OpKind::Merge, "merge", parts, std::vector<Val*>{current});
    }
  }
  return define(OpKind::Reshape, "reshape", joined({x}, extents_of(axes)), axes, x->dtype(), {}, root);
}

TensorView* reshape_constant(TensorView* x, Sizes from, const Sizes& to) {
  if (std::ranges::count(to, 0) != 0) return full(literals(to), IrBuilder::create<Val>(false), x->dtype());
  const Recipe recipe = recipe_for(x->dims(), from, to);
  if (!recipe.squeezed.empty()) x = squeeze(x, recipe.squeezed);
  if (recipe.transforms()) {
    for (const int64_t axis : recipe.squeezed | std::views::reverse) from.erase(from.begin() + axis);
    Sizes made;
    for (size_t axis = 0; axis < to.size(); ++axis) {
      if (!recipe.is_new[axis]) made.push_back(to[axis]);
    }
    x = transformed(x, from, made, recipe.steps);
  }
  return std::ranges::count(recipe.is_new, true) == 0 ? x : broadcast(x, recipe.is_new);
}

/// No transforms can be chosen yet. It keeps the axes at either end that it gives their own sizes.
TensorView* reshape_at_run_time(TensorView* x, const std::vector<Val*>& sizes) {
  const Domain dims = x->dims();
  Domain root(dims.size());
  Domain axes(sizes.size());
  const auto keeps = [&](size_t from, size_t to) {
    if (!is_extent_of(sizes[to], dims[from])) return false;
    root[from] = axes[to] = axis_of_extent(dims[from]->extent());
    return true;
  };
  const size_t most = std::min(dims.size(), sizes.size());
  size_t front = 0;
  while (front < most && keeps(front, front)) ++front;
  size_t back = 0;
  while (front + back < most && keeps(dims.size() - 1 - back, sizes.size() - 1 - back)) ++back;
  for (size_t axis = front; axis + back < dims.size(); ++axis) root[axis] = axis_like(dims[axis]);
  for (size_t axis = front; axis + back < sizes.size(); ++axis)
    axes[axis] = axis_of_extent(sizes[axis]->constantInt() == -1 ? unknown_extent() : sizes[axis]);
  return define(OpKind::Reshape, "reshape", joined({x}, sizes), axes, x->dtype(), {}, root);
}

}  // namespace

TensorView* reshape(TensorView* x, const std::vector<Val*>& given_sizes) {
  require_values("reshape", {x});
  const std::vector<Val*> sizes = as_sizes("reshape", "new_shape", given_sizes);
  NVF_REQUIRE(std::ranges::count(sizes, -1, &Val::constantInt) <= 1, "reshape: at most one size may be -1");
  for (const Val* size : sizes) {
    NVF_REQUIRE(size->constantInt().value_or(0) >= -1, "reshape: expected sizes of -1 or more, but got {}",
                size->toString());
  }
  const std::optional<Sizes> from = constants(extents_of(x->dims()));
  const std::optional<Sizes> asked = constants(sizes);
  if (!from || !asked) return reshape_at_run_time(x, sizes);
  const std::optional<Sizes> to = fitted_sizes(*from, *asked);
  NVF_REQUIRE(to, "reshape: sizes {} do not fit the {} elements of a tensor of sizes {}", *asked,
              constant_product(extents_of(x->dims())).value_or(0), *from);
  return reshape_constant(x, *from, *to);
}

TensorView* reshape(TensorView* x, const std::vector<int64_t>& old_sizes, const std::vector<int64_t>& new_sizes) {
  require_values("reshape", {x});
  const auto fits = [](const IterDomain* id, int64_t size) {
    return size >= 0 && id->extent()->constantInt().value_or(size) == size;
  };
  NVF_REQUIRE(std::ranges::equal(x->dims(), old_sizes, fits), "reshape: {} are not the sizes of {}", old_sizes,
              x->toString());
  const std::optional<Sizes> to = fitted_sizes(old_sizes, new_sizes);
  NVF_REQUIRE(to, "reshape: cannot make the sizes {} of {}", new_sizes, old_sizes);
  // `full` would not read the operand, and so would not notice one that has elements after all.
  if (std::ranges::count(*to, 0) != 0) return reshape(x, literals(*to));
  return reshape_constant(x, old_sizes, *to);
}

TensorView* flatten(TensorView* x, int64_t first, int64_t last) {
  require_values("flatten", {x});
  std::vector<Val*> sizes = x->rank() == 0 ? std::vector{literal(1)} : shape(x);
  first = wrapAxis("flatten", first, std::ssize(sizes));
  last = wrapAxis("flatten", last, std::ssize(sizes));
  NVF_REQUIRE(first <= last, "flatten: the first axis, {}, is after the last, {}", first, last);
  for (; last > first; --last) {
    const std::optional<int64_t> known = constant_product({sizes[last - 1], sizes[last]});
    sizes[last - 1] = known ? literal(*known) : mul(sizes[last - 1], sizes[last]);
    sizes.erase(sizes.begin() + last);
  }
  return reshape(x, sizes);
}

}  // namespace nvfuser

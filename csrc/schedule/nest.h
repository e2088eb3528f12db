#pragma once

// One tensor's transforms in numbers: how the positions of its loops give its coordinates, and the reverse.

#include <algorithm>

#include "index/index_map.h"
#include "schedule/loop_tree.h"

namespace nvfuser {

/// A tensor that is inlined in a larger consumer takes over that one's steps to the loops they share, and so is
/// computed again for each position on the axes that it lacks.
class Nest {
 public:
  /// Numbers the axes at every step. A root axis of size 1 is `kUnit`, and so is all that is made of it alone.
  using Axis = int32_t;
  static constexpr Axis kUnit = -1;

  struct Host {
    const TensorView& tensor;
    const Nest& nest;
  };

  struct Step {
    OpKind kind;
    std::vector<Axis> in;
    std::vector<Axis> out;
    SwizzleType swizzle = SwizzleType::NoSwizzle;
  };

  /// Where the loops are at one moment.
  struct Point {
    std::vector<Index> values;
    /// Where that is inside the logical domain, and inside the root domain too. Uneven splits overshoot.
    Condition in_logical;
    Condition in_root;
  };

  /// `host` is the consumer whose loops it follows, if it is inlined.
  Nest(const TensorView& tensor, const Shape& root_shape, const LoopPath& path, const std::optional<Host>& host);

  /// The axis that each loop of its path counts.
  const std::vector<Axis>& loops() const { return loops_; }
  /// They lead from the root domain to the loops.
  const std::vector<Step>& steps() const { return steps_; }
  /// They lead from axes on that way to a shared tensor's allocation domain, where its loops have since gone another.
  const std::vector<Step>& side_steps() const { return side_steps_; }
  /// Whether it has taken over a step of its host's on an axis that it lacks.
  bool is_repeated() const { return std::ranges::count(is_lacking_, true) != 0; }
  Axis axis_of(const IterDomain* id) const { return axes_.at(id); }
  Number extent(Axis axis) const { return axis == kUnit ? 1 : extents_[axis]; }

  /// Finds the point from a position for each loop.
  Point backward(std::span<const Index> positions) const;
  /// The value of each axis at an element, spelt as far as can be as `reader` spells it at `point`.
  /// `in_general`, unless it is empty, has the same coordinates in terms of the reader's root coordinates.
  std::vector<Index> forward(std::span<const Index> coordinates, std::span<const Index> in_general, const Nest& reader,
                             const Point& point) const;
  std::vector<Index> root_coordinates(const Point& point) const;
  /// The reduced axes are left out.
  std::vector<Index> coordinates(const Point& point) const;

  /// The axes that tell apart the elements of the loops `is_kept`, outermost in memory first. They are those of the
  /// allocation domain, if `allocation` has any, but taken apart where a kept loop and another share one, or
  /// where a swizzle comes of one.
  std::vector<Axis> storage_axes(const std::vector<bool>& is_kept, const Domain& allocation) const;

 private:
  Axis add_axis(Number extent, bool is_lacking = false);
  const Step* step_from(Axis axis) const;
  /// What an axis has become by merges with axes that this tensor lacks.
  Axis widened(Axis axis) const;
  /// Sets the step's swizzle, and returns the extents of its results.
  std::vector<Number> results_of(const Expr& transform, Step& step) const;
  /// A transform of a unit makes no step, and hands on its other operand. Returns whether this is one.
  static bool passes_units(Step& step, size_t results);
  void add_step(const Expr& transform, bool keeps_units);
  void add_side_step(const Expr& transform);
  /// Returns this tensor's axis, if it has one, for each of the loops that they share.
  std::vector<Axis> follow(const Host& host, size_t shared_loops);
  void apply(const Step& step, std::vector<Index>& values) const;
  /// A reshape divides a coordinate to get the parts that splits had joined in it. This gives back such a part.
  Index respelt(const Index& coordinate, const Point& point) const;
  [[noreturn]] void refuse_inlining() const;

  const TensorView* tensor_;
  std::vector<Number> extents_;
  std::vector<bool> is_lacking_;
  std::vector<Step> steps_;
  std::vector<Step> side_steps_;
  /// The first steps lead from the root domain to the logical one.
  size_t root_steps_ = 0;
  std::unordered_map<const Val*, Axis> axes_;
  std::vector<Axis> loops_;
};

}  // namespace nvfuser

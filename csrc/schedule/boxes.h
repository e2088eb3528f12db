#pragma once

// The tensor map of a TMA copy, which its consumer's splits and merges imply.

#include "schedule/kernel_reader.h"

namespace nvfuser {

/// How the tile of a TMA copy lies in the global tensor.
class Boxes {
 public:
  /// `copy` is the consumer, and `global` the side in global memory, which is `node`. The loops are at `point`, and at
  /// `corner` but for those of the tile, which are at 0. Refuses transforms that no tensor map describes.
  Boxes(const PlacedTensor& copy, const TensorView& global, const Node& node, const Nest::Point& point,
        const Nest::Point& corner);

  /// Where the hardware puts the element at `point` in its tile, before any swizzle.
  Index place_in_tile() const;
  /// Whether a box, with its element stride, reaches elements of the next one.
  bool overshoots() const;
  /// Returns the map, and the coordinates of `corner` in it. Refuses one that is beyond the hardware.
  std::pair<TensorMap, std::vector<Index>> map(int64_t swizzle_bytes) const;

 private:
  /// What an axis of the nest is to the copy.
  struct Part {
    enum class Kind : uint8_t {
      Counter,  // it counts instructions, so it has a box of 1
      Tile,     // it is all in the tile
      Strided,  // it is one box, of which the tile has every `step`-th element
      Boxed,    // it is cut into boxes
      Viewed,   // it lies between the global axes and the dimensions of the map
    };

    Kind kind = Kind::Counter;
    int64_t box = 1;
    int64_t step = 1;
    /// The position in the tile along it.
    Index place;
  };

  struct Dimension {
    Nest::Axis axis;
    int64_t size;
    /// It counts elements.
    int64_t stride;
    /// It is declared contiguous with the next one inside it.
    bool is_contiguous;
    Part part;
    Index coordinate;
  };

  Part operand_of(const Nest::Step& step, const Nest::Point& point) const;
  void list_global_axes(const TensorView& global);
  void view(const Nest::Step& step);
  std::vector<Dimension> joined(int64_t swizzle_bytes) const;
  void check_limits(const TensorMap& map) const;

  const Nest& nest_;
  const TensorView& tensor_;
  const Node& node_;
  std::string name_;
  std::vector<Part> parts_;
  /// The innermost comes first.
  std::vector<Dimension> dimensions_;
};

}  // namespace nvfuser

#pragma once

#include <deque>

#include "graph/bind.h"
#include "ops/alias.h"
#include "ops/arith.h"
#include "ops/tensor_view_builder.h"

namespace nvfuser::testing {

/// An active fusion, with an argument for each of its inputs.
class FusionFixture {
 public:
  /// Adds a dense Float input whose sizes are known at run time. Plans need no `data`.
  TensorView* input(const Shape& sizes, void* data = nullptr) {
    TensorView* tensor = TensorViewBuilder().ndims(sizes.size()).contiguity(true).build();
    fusion.addInput(tensor);
    arguments.push_back({.is_tensor = true,
                         .dtype = DataType::Float,
                         .sizes = borrowed_.emplace_back(sizes),
                         .strides = borrowed_.emplace_back(row_major_strides(sizes)),
                         .data = data});
    return tensor;
  }

  /// Adds a Float input that declares these sizes, and has no argument.
  TensorView* declared_input(const Shape& sizes) {
    TensorView* tensor = TensorViewBuilder().shape(sizes).build();
    fusion.addInput(tensor);
    return tensor;
  }

  Fusion fusion;
  std::vector<Argument> arguments;

 private:
  FusionGuard guard_{&fusion};
  std::deque<Shape> borrowed_;
};

}  // namespace nvfuser::testing

#pragma once

#include <utility>

#include "ir/fusion_guard.h"

namespace nvfuser {

/// Declares a tensor that no op computes, to be made an input.
class TensorViewBuilder {
 public:
  /// Without `shape`, every size is known at run time.
  TensorViewBuilder& ndims(size_t rank) { return with(rank_, rank); }
  /// -1 is known at run time and 1 is a broadcast axis.
  TensorViewBuilder& shape(std::vector<int64_t> sizes) { return with(shape_, std::move(sizes)); }
  TensorViewBuilder& dtype(DataType dtype) { return with(dtype_, dtype); }
  TensorViewBuilder& contiguity(bool everywhere) { return with(contiguity_, everywhere); }
  /// The flags are in memory order, outermost first. No flag on an axis whose size is not 1 declares it expanded.
  TensorViewBuilder& contiguity(Contiguity flags) { return with(contiguity_, std::move(flags)); }
  // It is a template, so that braces are not ambiguous.
  template <class = void>
  TensorViewBuilder& contiguity(const std::vector<bool>& flags) {
    return contiguity(Contiguity(flags.begin(), flags.end()));
  }
  /// The axes that repeat one element, with a stride of 0.
  TensorViewBuilder& expanded(std::vector<bool> flags) { return with(expanded_, std::move(flags)); }
  /// The rank in memory of each axis, where 0 is the fastest.
  TensorViewBuilder& strideOrder(std::vector<int64_t> order) { return with(stride_order_, std::move(order)); }

  TensorView* build() const;

 private:
  template <class Field, class Value>
  TensorViewBuilder& with(Field& field, Value&& value) {
    field = std::forward<Value>(value);
    return *this;
  }

  std::optional<size_t> rank_;
  std::optional<std::vector<int64_t>> shape_;
  DataType dtype_ = DataType::Float;
  std::variant<bool, Contiguity> contiguity_ = false;
  std::vector<bool> expanded_;
  std::vector<int64_t> stride_order_;
};

/// `axes` sorted by a stride order, outermost first. An empty order is row-major.
Domain inMemoryOrder(std::string_view op, const Domain& axes, const std::vector<int64_t>& stride_order);

}  // namespace nvfuser

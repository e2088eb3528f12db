#pragma once

#include <variant>

#include "python/torch_products.h"
#include "python/torch_reader.h"
#include "runtime/graph_cache.h"

namespace nvfuser::python {

/// All that a planned run assumes of one argument: a number's value, or everything about a tensor but its address.
void append_description(const Argument& argument, std::vector<int64_t>& description);

/// Consecutive kernels and matrix products of a compiled graph, planned for one description of their inputs. See
/// `nvfuser._backend.running`. Use it only while holding the GIL.
struct PlannedRun {
  using Item = std::variant<BoundLaunch, TorchProduct>;

  int device = Argument::kCpu;
  std::vector<int64_t> description;
  /// The first buffers are this many inputs, which are tensors. One follows for each of `allocations`.
  size_t input_buffers = 0;
  std::vector<TensorLayout> allocations;
  std::vector<Item> items;
  /// Each has a buffer and a layout. If the buffer is an input, the result has taken that over.
  std::vector<std::pair<size_t, TensorLayout>> results;
  /// These are positions among the inputs, in ascending order. No product follows a write.
  std::vector<size_t> written;
  /// A function of the stream's handle and of whether there are products. It gives the stream to capture on with a
  /// context manager to capture in, or None for no capture.
  PyObject* prepare_capture = nullptr;
  mutable GraphCache graphs;

  /// Returns the results; or None, having changed nothing, if the steps have to run one at a time.
  py::object operator()(py::handle inputs) const;

 private:
  bool fits(std::span<const Argument> arguments) const;
  bool launch(std::span<char* const> buffers, Stream stream) const;
  GraphLauncher capture(std::span<char* const> buffers, Stream stream) const;
  bool replay_or_launch(std::vector<char*>& buffers, Stream stream) const;
};

}  // namespace nvfuser::python

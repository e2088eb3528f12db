#include "compiler/write_back.h"

#include <algorithm>
#include <limits>

#include "driver/fixed_kernels.h"
#include "support/require.h"

namespace nvfuser {
namespace {

// These must match device/strided_copy.cu.
constexpr int64_t kThreads = 128;
constexpr int64_t kUnroll = 2;
constexpr size_t kMostAxes = 4;

struct Run {
  int64_t size;
  int64_t stride_bytes;
};

/// The axes in memory order, innermost first, with neighbours that leave no gap joined. There is at least one.
std::vector<Run> runs_of(const Node& node) {
  const int64_t element = dataTypeSize(node.dtype);
  std::vector<Run> axes;
  for (size_t axis = 0; axis < node.shape.size(); ++axis) {
    if (node.shape[axis] > 1) axes.push_back({node.shape[axis], node.strides[axis] * element});
  }
  std::ranges::sort(axes, {}, &Run::stride_bytes);
  std::vector<Run> runs;
  for (const Run& axis : axes) {
    if (!runs.empty() && axis.stride_bytes == runs.back().size * runs.back().stride_bytes) {
      runs.back().size *= axis.size;
    } else {
      runs.push_back(axis);
    }
  }
  if (runs.empty()) runs.push_back({1, element});
  return runs;
}

}  // namespace

std::optional<Program::Kernel> fixed_write_back(const Graph& graph, const Segment& segment, const Target& target) {
  using Kind = kir::Parameter::Kind;
  constexpr int64_t kVector = Node::kVectorBytes;
  const NodeId copy = segment.anchors[0].node;
  const Node& to = graph[copy];
  if (!to.runs_last() || to.elements() == 0 || target.threads_per_block < kThreads) return std::nullopt;
  const Node& from = graph[to.operands[0]];
  NVF_ENSURE(segment.anchors.size() == 1 && from.dtype == to.dtype && from.shape == to.shape);
  if (from.strides != dense_strides_like(to.shape, to.strides)) return std::nullopt;

  std::vector<Run> runs = runs_of(to);
  int64_t unit = dataTypeSize(to.dtype);
  int64_t tail = 0;
  if (runs[0].stride_bytes == unit) {
    tail = runs[0].size * unit % kVector;
    const auto is_aligned = [&](const Run& run) { return tail == 0 && run.stride_bytes % kVector == 0; };
    // The planner can shift and peel such rows into whole vectors.
    if (to.alignment < kVector || !std::all_of(runs.begin() + 1, runs.end(), is_aligned)) return std::nullopt;
    runs[0] = {runs[0].size * unit / kVector, kVector};
    unit = kVector;
  }
  const int64_t units = to.bytes() / unit;
  if (runs.size() > kMostAxes || units > std::numeric_limits<int32_t>::max() || to.alignment < unit)
    return std::nullopt;
  runs.resize(kMostAxes, {1, 0});

  const FixedKernel& kernel = strided_copy_kernel();
  kir::PrintedKernel printed{
      .name = kernel.name,
      .text = std::string(kernel.text),
      .parameters = {{.kind = Kind::Tensor, .source = to.operands[0], .declaration = "const char* from"},
                     {.kind = Kind::Tensor, .source = copy, .declaration = "char* to"}},
      .launch = {.grid = {std::max<int64_t>(ceil_div(units, kThreads * kUnroll), 1), 1, 1},
                 .threads = kThreads,
                 .uses_dependent_launch = target.has_dependent_launch()}};
  const auto pass = [&](std::string_view name, int64_t number) {
    printed.parameters.push_back({.kind = Kind::Fixed,
                                  .dtype = DataType::Int,
                                  .fixed = kir::encode(number, DataType::Int),
                                  .declaration = fmt::format("const int64 {}", name)});
  };
  pass("unit_bytes", unit);
  pass("units", units);
  pass("tail", tail);
  for (size_t axis = 0; axis + 1 < kMostAxes; ++axis) pass(fmt::format("size{}", axis), runs[axis].size);
  for (size_t axis = 0; axis < kMostAxes; ++axis) pass(fmt::format("stride{}", axis), runs[axis].stride_bytes);
  return Program::Kernel{std::move(printed),
                         fmt::format("{} elements, written back {} bytes at a time", to.elements(), unit),
                         KernelKind{Family::Pointwise}};
}

}  // namespace nvfuser

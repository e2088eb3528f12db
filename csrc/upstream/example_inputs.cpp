#include "upstream/example_inputs.h"

#include <algorithm>
#include <cmath>

#include "graph/bind.h"
#include "graph/size_operands.h"
#include "graph/views.h"
#include "ir/packing.h"
#include "support/require.h"

namespace nvfuser {
namespace {

struct Guess {
  /// These size the last unknown axis of each tensor, and its other unknown axes.
  int64_t inner;
  int64_t outer;
  /// Integers that decide shapes get this value.
  int64_t scalar;
};

/// Round sizes that leave the inputs a plausible bulk; then the static sizes, and their product in each tensor.
std::vector<int64_t> sizes_to_try(const Fusion& fusion) {
  constexpr double kMostElements = 1 << 26;
  constexpr size_t kMostSizes = 16;
  int64_t most_unknown = 0;
  std::vector<int64_t> declared;
  for (const TensorView* tensor : fusion.allTvs()) {
    int64_t unknown = 0;
    double elements = 1;
    for (const IterDomain* id : tensor->dims()) {
      const std::optional<int64_t> size = id->extent()->constantInt();
      unknown += size ? 0 : 1;
      declared.push_back(size.value_or(1));
      elements *= static_cast<double>(declared.back());
    }
    if (elements <= kMostElements) declared.push_back(static_cast<int64_t>(elements));
    most_unknown = std::max(most_unknown, unknown);
  }
  std::vector<int64_t> sizes;
  for (const int64_t size : {1024, 128, 32, 8, 2}) {
    if (std::pow(size, most_unknown) <= kMostElements) sizes.push_back(size);
  }
  for (const int64_t size : declared) {
    if (size > 1 && sizes.size() < kMostSizes && std::ranges::count(sizes, size) == 0) sizes.push_back(size);
  }
  sizes.push_back(1);
  return sizes;
}

Argument tensor_for(const TensorView& declared, const Guess& guess, std::deque<Shape>& storage) {
  const Domain dims = declared.dims();
  Shape& sizes = storage.emplace_back(dims.size());
  bool is_inner = true;
  for (size_t axis = dims.size(); axis-- > 0;) {
    const std::optional<int64_t> known = dims[axis]->extent()->constantInt();
    sizes[axis] = known ? *known : std::exchange(is_inner, false) ? guess.inner : guess.outer;
  }
  if (isPacked(declared)) sizes[packedAxis(declared)] /= 2;
  require_countable("input", sizes);

  Shape& strides = storage.emplace_back(dims.size());
  const std::vector<int64_t> order = declared.memoryOrder();
  const Contiguity contiguity = declared.memoryContiguity();
  int64_t dense_stride = 1;
  for (size_t place = order.size(); place-- > 0;) {
    if (!contiguity[place].has_value()) continue;
    strides[order[place]] = dense_stride;
    dense_stride *= sizes[order[place]];
  }
  return {.is_tensor = true,
          .dtype = isPacked(declared) ? DataType::Float4_e2m1fn_x2 : declared.dtype(),
          .sizes = sizes,
          .strides = strides,
          .device = declared.isCpuScalar() ? Argument::kCpu : 0};
}

ExampleInputs arguments_for(const Fusion& fusion, const Guess& guess) {
  ExampleInputs made;
  for (const Val* input : fusion.inputs()) {
    if (input->isA<TensorView>()) {
      made.arguments.push_back(tensor_for(*input->as<TensorView>(), guess, made.storage));
    } else {
      const int64_t number = kindOf(input->dtype()) == TypeKind::Integer ? guess.scalar : 1;
      made.arguments.push_back({.scalar = convertValue(number, input->dtype())});
    }
  }
  return made;
}

std::vector<Guess> guesses_for(const Fusion& fusion) {
  const std::vector<int64_t> sizes = sizes_to_try(fusion);
  const bool has_shape_scalars = std::ranges::count(decides_shapes(fusion), true) != 0;
  std::vector<Guess> guesses;
  for (const bool is_flat : {false, true}) {
    for (const int64_t size : sizes) {
      guesses.push_back({size, is_flat ? 1 : size, size});
      if (has_shape_scalars) guesses.push_back({size, is_flat ? 1 : size, 1});
    }
  }
  return guesses;
}

}  // namespace

ExampleInputs example_arguments(std::string_view op, const Fusion& fusion,
                                const std::function<void(std::span<const Argument>)>& use) {
  std::string refusal;
  bool has_bound = false;
  for (const Guess& guess : guesses_for(fusion)) {
    try {
      ExampleInputs made = arguments_for(fusion, guess);
      bind_arguments(fusion, made.arguments);
      // What is wrong with arguments that fit says more than why others did not.
      if (!std::exchange(has_bound, true)) refusal.clear();
      if (use) use(made.arguments);
      return made;
    } catch (const InternalError&) {
      throw;
    } catch (const Error& error) {
      if (refusal.empty()) refusal = error.what();
    }
  }
  fail("{} takes no arguments, and none of those that it made up will do: {}", op, refusal);
}

}  // namespace nvfuser

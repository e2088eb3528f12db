#include "ops/op_table.h"

#include <deque>
#include <unordered_map>

#include "ops/host_functions.h"
#include "support/require.h"

namespace nvfuser {
namespace {

using enum Trait;
using namespace host;

int64_t whole_blocks(int64_t size, int64_t block) {
  NVF_REQUIRE(block > 0 && size % block == 0,
              "block quantisation: the last axis has {} elements, which is no multiple of the block size {}", size,
              block);
  return size / block;
}

#define HOST(...) []([[maybe_unused]] auto a, [[maybe_unused]] auto b) -> Answer { return __VA_ARGS__; }
#define NVF_OP(op, operands, type_rule, kinds, for_floats, for_integers, text, ...) \
  {.name = #op,                                                                     \
   .arity = (operands),                                                             \
   .result = Result::type_rule,                                                     \
   .accepted_kinds = (kinds),                                                       \
   .cuda = (for_floats),                                                            \
   .integer_cuda = (for_integers),                                                  \
   .description = (text),                                                           \
   __VA_ARGS__},

constexpr ElementwiseOp kUserOps[] = {
#include "ops/elementwise.def"
};

// clang-format off
constexpr ElementwiseOp kInternalOps[] = {
NVF_OP(sum_over_count, 2, Promoted, "f", "{0} / {1}", "", "The division that ends a variance's mean.",
       .shown_as = "div", .torch_formula = "a / b")
NVF_OP(whole_size, 1, Promoted, "f", "{0}", "", "A floating scalar that serves as a size, and so must be whole.",
       .traits = Exact, .torch_formula = "whole_size(a)")
NVF_OP(fma, 3, Promoted, "f", "fma({0}, {1}, {2})", "", "a * b + c.", .traits = Commonplace)
NVF_OP(fma_minus, 3, Promoted, "f", "fma({0}, {1}, -{2})", "", "a * b - c.", .traits = Commonplace, .shown_as = "fma")
NVF_OP(minus_fma, 3, Promoted, "f", "fma(-{0}, {1}, {2})", "", "c - a * b.", .traits = Commonplace, .shown_as = "fma")
// These take a seed, an offset, a counter and which word of the draw to use.
NVF_OP(random_uniform_float, 4, Promoted, "i", "uniform_float(philox({0}, {1}, {2}), {3})", "", "",
       .traits = Random, .shown_as = "uniform")
NVF_OP(random_uniform_double, 4, Promoted, "i", "uniform_double(philox({0}, {1}, {2}), {3})", "", "",
       .traits = Random, .shown_as = "uniform")
NVF_OP(random_normal_float, 4, Promoted, "i", "normal_float(philox({0}, {1}, {2}), {3})", "", "",
       .traits = Random, .shown_as = "normal")
NVF_OP(random_normal_double, 4, Promoted, "i", "normal_double(philox({0}, {1}, {2}), {3})", "", "",
       .traits = Random, .shown_as = "normal")
// These take a rank too, and compare a uniform draw's with it.
NVF_OP(random_below, 5, Boolean, "i", "uniform_rank(philox({0}, {1}, {2}), {3}) < unsigned({4})", "", "",
       .traits = Random, .shown_as = "uniform")
NVF_OP(random_at_least, 5, Boolean, "i", "uniform_rank(philox({0}, {1}, {2}), {3}) >= unsigned({4})", "", "",
       .traits = Random, .shown_as = "uniform")
// Block quantisation has the same bits on every GPU, so its divisions have no form in hardware.
NVF_OP(rounded_div, 2, Promoted, "f", "{0} / {1}", "", "a / b, correctly rounded.", .traits = Commonplace,
       .shown_as = "div", .torch_formula = "a / b")
NVF_OP(finite_reciprocal, 1, Promoted, "f", "fmin(1 / {0}, 0x1.fffffep127f)", "",
       "1 / x, or the largest Float in place of anything larger and of NaN.", .traits = Commonplace,
       .shown_as = "reciprocal", .torch_formula = "torch.fmin(1 / a, a.new_tensor(torch.finfo(torch.float32).max))")
NVF_OP(power_of_two_above, 1, Promoted, "f", "power_of_two_above({0})", "", "Rounds up to a Float8_e8m0fnu.",
       .traits = Commonplace, .torch_formula = "power_of_two_above(a)")
NVF_OP(larger_magnitude, 2, Promoted, "f", "fmax(fabs({0}), fabs({1}))", "", "The larger size, ignoring NaN.",
       .torch_formula = "torch.fmax(a.abs(), b.abs())")
NVF_OP(whole_blocks, 2, Promoted, "i", "", "{0} / {1}", "How many blocks of b elements make a size of a.",
       .traits = Exact, .torch_formula = "a // b", .on_integers = HOST(whole_blocks(a, b)))
// Binding introduces the rest. The first two take a position in a pair of Float4 elements.
NVF_OP(unpack_float4, 2, Promoted, "i", "Float4E2M1::in_pair({0}, {1})", "", "", .traits = Commonplace,
       .shown_as = "unpack")
NVF_OP(place_float4, 2, Promoted, "i", "{0}.placed_in_pair({1})", "", "", .traits = Commonplace, .shown_as = "pack")
NVF_OP(search_step, 4, Promoted, "i", "{0} <= {1} ? {2} : {3}", "", "", .traits = EndsSearchStep | Commonplace,
       .shown_as = "search")
NVF_OP(tiled_row_start, 4, Promoted, "i", "tiled_row_start({0}, {1}, {2}, {3})", "", "", .traits = Commonplace)
};
// clang-format on

#undef NVF_OP
#undef HOST

/// The rows, with their variants.
class Table {
 public:
  Table() {
    rows.assign(std::begin(kUserOps), std::end(kUserOps));
    rows.insert(rows.end(), std::begin(kInternalOps), std::end(kInternalOps));
    for (ElementwiseOp& op : rows) {
      if (op.shown_as.empty()) op.shown_as = op.name;
      by_name[op.name] = &op;
      op.outlined = &outlined(op);
      if (!op.hardware_cuda.empty()) op.in_hardware = &in_hardware(op);
    }
  }

  std::vector<ElementwiseOp> rows;
  std::unordered_map<std::string_view, const ElementwiseOp*> by_name;

 private:
  ElementwiseOp& add_variant(std::string_view prefix, const ElementwiseOp& op) {
    auto& [name, variant] = variants_.emplace_back(std::string(prefix).append(op.name), op);
    variant.name = name;
    return variant;
  }

  const ElementwiseOp& outlined(const ElementwiseOp& op) {
    ElementwiseOp& variant = add_variant("outlined_", op);
    variant.outlines = &op;
    return variant;
  }

  const ElementwiseOp& in_hardware(const ElementwiseOp& op) {
    ElementwiseOp& variant = add_variant("hardware_", {op.name, op.arity, Result::Promoted, "f", op.hardware_cuda});
    variant.shown_as = op.shown_as;
    variant.approximates = &op;
    return variant;
  }

  std::deque<std::pair<std::string, ElementwiseOp>> variants_;
};

const Table& table() {
  static const Table built;
  return built;
}

/// Changes the innermost function of the first operand, if there is one.
std::string with_call_out_of_line(std::string cuda) {
  const size_t end = cuda.rfind('(', cuda.rfind("{0}"));
  if (end == std::string::npos) return cuda;
  const size_t start = cuda.find_last_of(" (", end - 1) + 1;
  return cuda.insert(end, ">").insert(start, "out_of_line<decltype(copy_of({0})), ");
}

}  // namespace

bool ElementwiseOp::accepts(TypeKind kind) const {
  return accepted_kinds.find("bifc"[static_cast<size_t>(kind)]) != std::string_view::npos;
}

std::string ElementwiseOp::accepted_in_words() const {
  std::vector<std::string_view> words;
  if (accepts(TypeKind::Boolean)) words.emplace_back("Bool");
  if (accepts(TypeKind::Integer)) words.emplace_back("integer");
  if (accepts(TypeKind::Floating)) words.emplace_back("floating");
  if (accepts(TypeKind::Complex)) words.emplace_back("complex");
  return fmt::format("{}", fmt::join(words, " or "));
}

std::string ElementwiseOp::cuda_for(TypeKind kind) const {
  if (outlines) return with_call_out_of_line(outlines->cuda_for(kind));
  if (kind == TypeKind::Complex && !has(Moves)) {
    return fmt::format("complex_{}({})", name, std::string_view("{0}, {1}, {2}").substr(0, 5 * arity - 2));
  }
  return std::string(kind <= TypeKind::Integer && !integer_cuda.empty() ? integer_cuda : cuda);
}

std::span<const ElementwiseOp> elementwise_ops() { return all_elementwise_ops().first(std::size(kUserOps)); }

std::span<const ElementwiseOp> all_elementwise_ops() { return table().rows; }

const ElementwiseOp& op_named(std::string_view name) {
  const auto found = table().by_name.find(name);
  NVF_REQUIRE(found != table().by_name.end(), "there is no elementwise op named '{}'", name);
  return *found->second;
}

}  // namespace nvfuser

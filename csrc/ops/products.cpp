#include "ops/products.h"

#include <algorithm>

#include "ops/alias.h"
#include "ops/arith.h"
#include "ops/building.h"
#include "ops/library.h"

namespace nvfuser {
namespace {

void require_one_dtype(std::string_view op, const std::vector<Val*>& operands) {
  require_values(op, operands);
  std::vector<DataType> dtypes;
  for (const Val* operand : operands) dtypes.push_back(operand->dtype());
  NVF_REQUIRE(std::ranges::count(dtypes, dtypes[0]) == std::ssize(dtypes),
              "{}: expected operands of one dtype, but got {}", op, fmt::join(dtypes, ", "));
}

/// Sizes that are not constants are checked at run time.
void require_same_size(std::string_view op, std::string_view what, const Val* a, const Val* b) {
  NVF_REQUIRE(!a->constantInt() || !b->constantInt() || a->constantInt() == b->constantInt(),
              "{}: {} must be equal, but got {} and {}", op, what, a->toString(), b->toString());
}

Val* batch_size(Val* a, Val* b) {
  if (b->constantInt() == 1) return a;
  if (a->constantInt() == 1) return b;
  require_same_size("matmul", "batch sizes other than 1", a, b);
  if (a->constantInt()) return a;
  return b->constantInt() ? b : where(eq(a, literal(1)), b, a);
}

TensorView* product(const std::string& op, const std::vector<Val*>& operands, const std::vector<Val*>& sizes) {
  // A last operand has a bit for each argument that is there.
  Val* present = literal((int64_t{1} << operands.size()) - 1);
  return libraryCall(op, joined(operands, {present}), {{sizes, operands[0]->dtype(), -1}})[0];
}

}  // namespace

TensorView* matmul(TensorView* a, TensorView* b) {
  require_one_dtype("matmul", {a, b});
  NVF_REQUIRE(a->rank() > 0 && b->rank() > 0, "matmul: expected ranks of 1 or more, but got {} and {}", a->rank(),
              b->rank());
  const std::vector<Val*> left = shape(a);
  const std::vector<Val*> right = shape(b);
  require_same_size("matmul", "the inner sizes", left.back(), right[std::max<int64_t>(b->rank() - 2, 0)]);
  std::vector<Val*> sizes;
  for (int64_t from_end = std::max(a->rank(), b->rank()); from_end > 2; --from_end) {
    Val* own = from_end <= a->rank() ? left.end()[-from_end] : nullptr;
    Val* other = from_end <= b->rank() ? right.end()[-from_end] : nullptr;
    sizes.push_back(own && other ? batch_size(own, other) : own ? own : other);
  }
  if (a->rank() > 1) sizes.push_back(left.end()[-2]);
  if (b->rank() > 1) sizes.push_back(right.back());
  return product("matmul", {a, b}, sizes);
}

TensorView* linear(TensorView* x, TensorView* weight, TensorView* bias) {
  std::vector<Val*> operands = {x, weight};
  if (bias) operands.push_back(bias);
  require_one_dtype("linear", operands);
  NVF_REQUIRE(x->rank() >= 1 && (weight->rank() == 1 || weight->rank() == 2),
              "linear: expected an input of rank 1 or more and a weight of rank 1 or 2, but got {} and {}", x->rank(),
              weight->rank());
  std::vector<Val*> left = shape(x);
  std::vector<Val*> right = shape(weight);
  require_same_size("linear", "the inner sizes", left.back(), right.back());
  left.pop_back();
  right.pop_back();
  return product("linear", operands, joined(left, right));
}

}  // namespace nvfuser

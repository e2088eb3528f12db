#include "ops/library.h"

#include "ops/building.h"

namespace nvfuser {

std::vector<TensorView*> libraryCall(const std::string& name, const std::vector<Val*>& operands,
                                     const std::vector<LibraryResult>& results) {
  require_values(name, operands);
  NVF_REQUIRE(!operands.empty() && !results.empty(), "{}: expected at least one operand and one result", name);
  std::vector<Val*> inputs = operands;
  std::vector<int64_t> attributes = {std::ssize(operands)};
  std::vector<TensorView*> tensors;
  for (const auto& [sizes, dtype, like] : results) {
    NVF_REQUIRE(-1 <= like && like < std::ssize(operands), "{}: there is no operand {}", name, like);
    NVF_REQUIRE(unpackedType(dtype) != DataType::Float4_e2m1fn, "{}: its result cannot be of {}; cast first", name,
                dtype);
    tensors.push_back(IrBuilder::create<TensorView>(new_axes(name, sizes), dtype));
    inputs = joined(inputs, sizes);
    attributes.push_back(like);
  }
  IrBuilder::create<Expr>(OpKind::Library, name, inputs, std::vector<Val*>(tensors.begin(), tensors.end()), attributes);
  return tensors;
}

}  // namespace nvfuser

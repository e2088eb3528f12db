#include "ir/size_limits.h"

#include "fusion_fixture.h"
#include "harness.h"

namespace nvfuser::testing {
namespace {

TEST(the_first_input_or_output_past_the_limit_is_refused) {
  FusionFixture built;
  for (int64_t i = 0; i < kMostArguments; ++i) {
    built.fusion.addInput(IrBuilder::create<Val>(DataType::Int));
    built.fusion.addOutput(built.fusion.inputs().back());
  }
  CHECK_ERROR(built.input({1}), "a fusion has at most 65536 inputs");
  CHECK_ERROR(built.fusion.addOutput(built.fusion.inputs().back()), "a fusion has at most 65536 outputs");
}

TEST(the_first_operation_past_the_limit_is_refused) {
  const FusionFixture built;
  Val* value = IrBuilder::create<Val>(DataType::Int);
  for (int64_t i = 0; i < kMostExprs; ++i) value = neg(value);
  CHECK_ERROR(neg(value), "neg: a fusion has at most 1000000 operations");
}

}  // namespace
}  // namespace nvfuser::testing

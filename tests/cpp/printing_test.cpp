#include <iostream>
#include <sstream>

#include "fusion_fixture.h"
#include "harness.h"
#include "upstream/example_inputs.h"

namespace nvfuser::testing {
namespace {

std::string printed_by(const std::function<void()>& action) {
  const std::ostringstream text;
  std::streambuf* const console = std::cout.rdbuf(text.rdbuf());
  const std::string error = error_of(action);
  std::cout.rdbuf(console);
  CHECK_EQ(error, "no error");
  return text.str();
}

Shape made_up_sizes(const Fusion& fusion) {
  const ExampleInputs made = example_arguments("test", fusion);
  return {made.arguments[0].sizes.begin(), made.arguments[0].sizes.end()};
}

TEST(a_fusion_prints_its_transforms_and_its_unused_math) {
  FusionFixture f;
  TensorView* x = f.declared_input({4, 8});
  f.fusion.addOutput(exp(x)->split(1, 2));
  sin(x);
  const std::string math = f.fusion.toString();
  const std::string transforms = printed_by([&] { f.fusion.printTransforms(); });
  CHECK_CONTAINS(transforms, "Transforms:\n  T0_Float[i{4}, i{8}]\n    logical: [i{4}, i{8}]\n");
  CHECK_CONTAINS(transforms, ", i{2} = split(i{8}, [2, 1])\n    loop: [i{4}, ");
  CHECK_EQ(printed_by([&] { f.fusion.printMath(); }), math);
  CHECK_EQ(printed_by([&] { f.fusion.print(); }), math + transforms);
  CHECK_EQ(printed_by([&] { f.fusion.print(std::cout, /*include_tensor_transforms=*/false); }), math);
  CHECK_CONTAINS(printed_by([&] { f.fusion.printMath(/*from_outputs_only=*/false); }), math + "Unused:\n");
  CHECK_CONTAINS(f.fusion.mathToString(/*from_outputs_only=*/false), " = sin(T0");
}

TEST(print_kernel_plans_a_fusion_unless_it_has_a_schedule) {
  FusionFixture f;
  TensorView* y = exp(f.input({4, 8}));
  f.fusion.addOutput(y);
  CHECK_CONTAINS(printed_by([&] { f.fusion.printKernel(); }), "nvfuser_pointwise");
  y->split(1, 96)->axis(-1)->parallelize(ParallelType::TIDx);
  CHECK_CONTAINS(printed_by([&] { f.fusion.printKernel(CompileParams{}); }), "nvfuser_scheduled");
}

TEST(print_kernel_takes_the_index_type) {
  FusionFixture f;
  f.fusion.addOutput(exp(f.input({4, 8})));
  CHECK_CONTAINS(printed_by([&] { f.fusion.printKernel(); }), "using Index = int;");
  CHECK_CONTAINS(printed_by([&] { f.fusion.printKernel({.index_type = DataType::Int}); }), "using Index = int64;");
}

TEST(print_kernel_shrinks_sizes_until_a_schedule_fits) {
  FusionFixture f;
  TensorView* y = exp(f.input({4, 8}));
  f.fusion.addOutput(y);
  y->axis(0)->parallelize(ParallelType::TIDy);
  y->axis(1)->parallelize(ParallelType::TIDx);
  CHECK_CONTAINS(printed_by([&] { f.fusion.printKernel(); }), "__launch_bounds__(1024)");
}

TEST(made_up_sizes_fit_the_static_ones) {
  FusionFixture f;
  TensorView* x = f.declared_input({-1, -1});
  f.fusion.addOutput(neg(x));
  CHECK(made_up_sizes(f.fusion) == Shape{1024, 1024});
  f.fusion.addOutput(add(x, f.declared_input({768})));
  CHECK_EQ(made_up_sizes(f.fusion)[1], 768);

  FusionFixture reshaped;
  TensorView* flat = reshaped.declared_input({-1, -1});
  reshaped.fusion.addOutput(reshape(flat, {IrBuilder::create<Val>(int64_t{3}), IrBuilder::create<Val>(int64_t{5})}));
  CHECK_EQ(product(made_up_sizes(reshaped.fusion)), 15);
  reshaped.fusion.addOutput(reshape(flat, {IrBuilder::create<Val>(int64_t{7})}));
  CHECK_ERROR(reshaped.fusion.printKernel(), "printKernel takes no arguments, and none of those that it made up");
}

}  // namespace
}  // namespace nvfuser::testing

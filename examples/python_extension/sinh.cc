// A Python extension with one function, whose kernel is scheduled by hand. See run.py.

#include <nvfuser/fusion.h>
#include <nvfuser/ops/all_ops.h>
#include <nvfuser/runtime/executor.h>
#include <nvfuser/scheduler/tools/inlining.h>
#include <torch/csrc/utils/pybind.h>

namespace {

using namespace nvfuser;

KernelExecutor compile_sinh() {
  Fusion fusion;
  const FusionGuard guard(&fusion);
  TensorView* x = TensorViewBuilder().ndims(1).dtype(DataType::Float).build();
  fusion.addInput(x);
  TensorView* y = mul(sub(exp(x), exp(neg(x))), IrBuilder::create<Val>(0.5));
  fusion.addOutput(y);

  y->split(0, 128);
  y->axis(0)->parallelize(ParallelType::BIDx);
  y->axis(1)->parallelize(ParallelType::TIDx);
  TransformPropagator propagator(y);
  MaxLogicalDomainInfoSpanningTree(y).traverse(&propagator);
  scheduler_utils::parallelizeAllLike(y);
  inlineMost();

  KernelExecutor executor;
  executor.compile(&fusion);
  return executor;
}

at::Tensor fused_sinh(const at::Tensor& x) {
  static const KernelExecutor executor = compile_sinh();
  return executor.run({x})[0];
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("sinh", &fused_sinh, "The hyperbolic sine of a float32 vector.");
}

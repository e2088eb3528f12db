// An RMS norm as one kernel, on libtorch and with no Python. Without a GPU, it runs on the emulator.

#include <ATen/ops/randn.h>
#include <nvfuser/fusion.h>
#include <nvfuser/ops/all_ops.h>
#include <nvfuser/runtime/fusion_executor_cache.h>

#include <iostream>

using namespace nvfuser;

std::unique_ptr<Fusion> define_rms_norm() {
  auto fusion = std::make_unique<Fusion>();
  const FusionGuard guard(fusion.get());
  TensorView* x = TensorViewBuilder().ndims(2).dtype(DataType::Float).contiguity(true).build();
  TensorView* weight = TensorViewBuilder().ndims(1).dtype(DataType::Float).contiguity(true).build();
  Val* epsilon = IrBuilder::create<Val>(DataType::Double);
  fusion->addInput(x);
  fusion->addInput(weight);
  fusion->addInput(epsilon);

  TensorView* mean_square = div(sum(mul(x, x), {1}, /*keep_dim=*/true), size(x, 1));
  fusion->addOutput(mul(mul(x, rsqrt(add(mean_square, epsilon))), weight));
  return fusion;
}

int main() {
  const at::Device device = at::hasCUDA() ? at::kCUDA : at::kCPU;
  const at::Tensor x = at::randn({64, 1024}, device);
  const at::Tensor weight = at::randn({1024}, device);

  const FusionExecutorCache rms_norm(define_rms_norm());
  const std::vector<at::Tensor> outputs = rms_norm.runFusionWithInputs({x, weight, 1e-6});

  const at::Tensor expected = x.mul(x.square().mean(1, /*keepdim=*/true).add(1e-6).rsqrt()).mul(weight);
  const bool matches = outputs[0].allclose(expected, 1e-4, 1e-5);
  std::cout << rms_norm.getMostRecentCode() << "\nOn " << device << ", the result "
            << (matches ? "matches" : "differs from") << " torch's.\n";
  return matches ? 0 : 1;
}

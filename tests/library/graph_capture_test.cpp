// The executors under CUDA graph capture. It needs a GPU, and CUDA's headers to compile.

#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/zeros.h>
#include <c10/core/StreamGuard.h>
#include <fusion.h>
#include <ops/all_ops.h>
#include <runtime/fusion_executor_cache.h>

#undef CHECK  // torch has one too
#include "../cpp/harness.h"

namespace nvfuser {
namespace {

TEST(each_replay_reads_its_inputs_and_draws_afresh) {
  auto fusion = std::make_unique<Fusion>();
  const FusionGuard guard(fusion.get());
  TensorView* input = TensorViewBuilder().ndims(1).build();
  fusion->addInput(input);
  fusion->addOutput(add(input, rand_like(input)));
  const FusionExecutorCache cache(std::move(fusion));

  const at::Device device(at::kCUDA, 0);
  at::globalContext().lazyInitDevice(at::kCUDA);
  const c10::StreamGuard on_side_stream(c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(device));
  const at::Tensor x = at::zeros({4096}, device);
  cache.runFusionWithInputs({x});
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  const at::Tensor y = cache.runFusionWithInputs({x})[0];
  graph.capture_end();

  const auto noise_added_to = [&](double value) {
    x.fill_(value);
    graph.replay();
    const at::Tensor noise = y.sub(value);
    CHECK(std::abs(noise.mean().item<double>() - 0.5) < 0.03);
    return noise;
  };
  at::manual_seed(1);
  const at::Tensor first = noise_added_to(0);
  CHECK(!noise_added_to(2).allclose(first, 0, 1e-3));
  at::manual_seed(1);
  CHECK(noise_added_to(0).equal(first));
}

}  // namespace
}  // namespace nvfuser

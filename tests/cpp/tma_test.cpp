// TMA copies and circular buffers through the C++ names, run on the emulator.

#include "emulator/emulator.h"
#include "executor/executor.h"
#include "float_host.h"
#include "fusion_fixture.h"
#include "harness.h"
#include "schedule/inlining.h"
#include "schedule/propagation.h"

namespace nvfuser::testing {
namespace {

/// A block negates a row, a box at a time, between a TMA load and a TMA store.
struct Negation : FusionFixture {
  static constexpr int64_t kRows = 2;
  static constexpr int64_t kColumns = 1500;

  Negation() {
    for (size_t i = 0; i < data.size(); ++i) data[i] = static_cast<float>(i);
    TensorView* x = input({kRows, kColumns}, data.data());
    TensorView* out = neg(x);
    fusion.addOutput(out);
    load = x->cacheAfter(LoadStoreOpType::CpAsyncBulkTensorTile);
    TensorView* result = out->cacheBefore(LoadStoreOpType::CpAsyncBulkTensorTile);
    scheduler_utils::transformAllLike(out->split(1, 256));
    out->axis(0)->parallelize(ParallelType::BIDx);
    scheduler_utils::parallelizeAllLike(out);
    for (TensorView* cache : {load, result}) cache->setMemoryType(MemoryType::Shared);
    for (TensorView* copy : {load, out}) copy->axis(-1)->parallelize(ParallelType::Bulk);
    result->axis(-1)->parallelize(ParallelType::TIDx);
    inlineMost();
  }

  /// Checks the result, and returns the kernel that gave it.
  kir::PrintedKernel run() const {
    FloatHost host;
    Executor executor(fusion, {.auto_schedule = false});
    const std::vector<HostTensor> outputs = executor.execute(arguments, emulator::device(), host);
    for (size_t i = 0; i < data.size(); ++i) CHECK_EQ(static_cast<float*>(outputs[0].data)[i], -data[i]);
    return executor.last_program()->kernels.at(0).printed;
  }

  std::vector<float> data = std::vector<float>(kRows * kColumns);
  TensorView* load;
};

TEST(a_tensor_map_follows_from_the_schedule) {
  const kir::PrintedKernel kernel = Negation().run();
  const TensorMap& map = *kernel.parameters.at(0).map;
  CHECK(map.element_bytes == 4 && map.swizzle_bytes == 0 && map.dimensions.size() == 2);
  CHECK(map.dimensions[0].size == 1500 && map.dimensions[0].box == 256);
  CHECK(map.dimensions[1].size == 2 && map.dimensions[1].box == 1 && map.dimensions[1].stride == 6000);
}

TEST(a_circular_buffer_is_pipelined_by_default) {
  const Negation negation;
  CHECK(!negation.load->isCircularBuffered());
  negation.load->circularBuffer(4);
  CHECK(negation.load->circularBufferOptions() == CircularBufferOptions{Pipelined(), 4, 3});
  const kir::PrintedKernel kernel = negation.run();
  CHECK(kernel.launch.threads == 256 && kernel.shared_bytes >= int64_t{5} * 1024);
}

TEST(specialised_warps_share_registers) {
  const Negation negation;
  CHECK_ERROR(negation.load->circularBuffer(4, 1, WarpSpecialized(ParallelType::BIDx)), "extend TIDx, TIDy or TIDz");
  negation.load->circularBuffer(4, 1, WarpSpecialized(ParallelType::TIDx, std::make_pair(40, 232)));
  const kir::PrintedKernel kernel = negation.run();
  CHECK(kernel.launch.threads == 384 && kernel.launch.blocks_per_sm == 1);
}

}  // namespace
}  // namespace nvfuser::testing

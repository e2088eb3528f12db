// KernelExecutor and FusionExecutorCache on at::Tensor: on the GPU if there is one, and otherwise on the emulator.

#include <ATen/core/ivalue.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/randn.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <fusion.h>
#include <ops/all_ops.h>
#include <runtime/executor.h>
#include <runtime/fusion_executor_cache.h>
#include <scheduler/all_schedulers.h>
#include <type.h>

#include <future>
#include <iostream>

#undef CHECK  // torch has one too
#include "../cpp/harness.h"

namespace nvfuser {
namespace {

using enum ParallelType;

at::Device device() { return at::hasCUDA() ? at::Device(at::kCUDA, 0) : at::Device(at::kCPU); }
at::Tensor sample(at::IntArrayRef sizes) { return at::randn(sizes, device()); }

bool is_close(const at::Tensor& actual, const at::Tensor& expected) {
  return actual.sizes() == expected.sizes() && actual.allclose(expected, 1e-4, 1e-4);
}

std::string printed_by(const std::function<void()>& action) {
  std::ostringstream text;
  const std::shared_ptr<std::streambuf> restore(std::cout.rdbuf(text.rdbuf()),
                                                [](std::streambuf* before) { std::cout.rdbuf(before); });
  action();
  return text.str();
}

TensorView* input(size_t rank, DataType dtype = DataType::Float, bool is_contiguous = false) {
  TensorView* tensor = TensorViewBuilder().ndims(rank).dtype(dtype).contiguity(is_contiguous).build();
  FusionGuard::getCurFusion()->addInput(tensor);
  return tensor;
}

Val* scalar_input(DataType dtype) {
  Val* scalar = IrBuilder::create<Val>(dtype);
  FusionGuard::getCurFusion()->addInput(scalar);
  return scalar;
}

std::unique_ptr<Fusion> define(const std::function<std::vector<Val*>()>& body) {
  auto fusion = std::make_unique<Fusion>();
  const FusionGuard guard(fusion.get());
  for (Val* output : body()) fusion->addOutput(output);
  return fusion;
}

std::unique_ptr<Fusion> negation(size_t rank = 2, DataType dtype = DataType::Float) {
  return define([&] { return std::vector<Val*>{neg(input(rank, dtype))}; });
}

/// A block of 64 threads for each 64 elements.
std::unique_ptr<Fusion> scheduled_negation() {
  std::unique_ptr<Fusion> fusion = negation(1);
  TensorView* output = fusion->outputs()[0]->as<TensorView>()->split(0, 64);
  output->axis(0)->parallelize(BIDx);
  output->axis(1)->parallelize(TIDx);
  return fusion;
}

// ---- arguments and results

TEST(results_convert_as_both_generations_read_them) {
  const FusionExecutorCache cache(negation());
  const at::Tensor x = sample({3, 5});
  const std::vector<at::Tensor> tensors = cache.runFusionWithInputs({x});
  const KernelArgumentHolder holder = cache.runFusionWithInputs(tensors);
  CHECK(tensors.at(0).equal(x.neg()) && tensors[0].device() == device());
  CHECK(holder[0].as<at::Tensor>().equal(x));
  CHECK(cache.runFusionWithInputs(holder)[0].as<at::Tensor>().equal(x.neg()));
}

TEST(results_are_edited_and_passed_on_as_tensors) {
  const at::Tensor x = sample({3, 5});
  auto outputs = FusionExecutorCache(negation()).runFusionWithInputs({x});
  auto first = outputs[0];
  first = first.neg();
  auto& in_place = outputs[0].as<at::Tensor>();
  outputs[0] = outputs[0].mul(2);
  CHECK(first.equal(x) && in_place.equal(x.mul(-2)));
  outputs.push_back(x);
  CHECK(at::cat(outputs).equal(at::cat({x.mul(-2), x})));

  KernelArgumentHolder holder{1};
  holder.push(std::vector{x, x});
  holder.push(outputs);
  CHECK(holder.size() == 5 && holder[2].as<at::Tensor>().is_same(x) && holder[3].as<at::Tensor>().is_same(outputs[0]));
}

TEST(numbers_come_plain_or_as_torch_holds_them) {
  const FusionExecutorCache cache(define([] {
    TensorView* x = input(1);
    Val* scale = scalar_input(DataType::Double);
    return std::vector<Val*>{add(mul(x, scale), scalar_input(DataType::Int))};
  }));
  const at::Tensor x = sample({9});
  const at::Tensor expected = x.mul(2.5).add(3);
  CHECK(is_close(cache.runFusionWithInputs({x, 2.5, 3})[0], expected));
  CHECK(is_close(cache.runFusionWithInputs({x, c10::Scalar(2.5), c10::Scalar(3)})[0], expected));
  CHECK(is_close(cache.runFusionWithInputs(std::vector<c10::IValue>{x, 2.5, 3})[0], expected));
  CHECK_ERROR(cache.runFusionWithInputs(std::vector<c10::IValue>{x, "text", 3}), "an IValue of kind String");
  CHECK_ERROR(KernelArgument{c10::Scalar(UINT64_MAX)}, "fits in int64_t, but got 18446744073709551615");
  CHECK_ERROR(KernelArgument{UINT64_MAX}, "fits in int64_t");
}

TEST(every_data_type_is_torchs) {
  for (const DataTypeInfo& info : dataTypes()) {
    const c10::ScalarType type = data_type_to_aten(info.type);
    CHECK(unpackedType(aten_to_data_type(type)) == unpackedType(info.type));
    CHECK_EQ(c10::getDtypeNames(type).first, info.torch_name);
  }
  CHECK_ERROR(aten_to_data_type(at::kQInt8), "no data type for torch's QInt8");
}

TEST(strides_offsets_and_lazy_flags_are_read) {
  const FusionExecutorCache cache(negation());
  for (const at::Tensor& x : {sample({6, 9}).t().slice(0, 1, 9, 2), sample({0, 4}), sample({3, 4})._neg_view()})
    CHECK(cache.runFusionWithInputs({x})[0].equal(x.neg()));
  const at::Tensor z = sample({7}).to(at::kComplexFloat).mul(c10::complex<double>(1, 2)).conj();
  CHECK(FusionExecutorCache(negation(1, DataType::ComplexFloat)).runFusionWithInputs({z})[0].equal(z.neg()));
}

TEST(bad_arguments_are_refused_by_position) {
  const FusionExecutorCache cache(negation());
  const at::Tensor x = sample({2, 2});
  CHECK_ERROR(cache.runFusionWithInputs({at::Tensor()}), "input 0: expected a tensor, but got an undefined one");
  CHECK_ERROR(cache.runFusionWithInputs({x.to(at::kMeta)}), "input 0: expected a dense tensor");
  CHECK_ERROR(cache.runFusionWithInputs({x.cpu().to_sparse()}), "input 0: expected a dense tensor");
  CHECK_ERROR(cache.runFusionWithInputs({x.to(at::kDouble)}), "input 0");
  CHECK_ERROR(cache.runFusionWithInputs({x, x}), "but got 2");
  CHECK_ERROR(cache.runFusionWithInputs({x.cpu()}, std::nullopt, 0), "input 0 is on cpu, but device is cuda:0");
  CHECK_ERROR(cache.getMostRecentCode(), "there is no kernel yet");
  CHECK_ERROR(FusionExecutorCache(nullptr), "expected a fusion, but got null");
}

TEST(a_call_keeps_no_tensor) {
  const FusionExecutorCache cache(negation());
  const at::Tensor x = sample({3, 5});
  const at::Tensor y = cache.runFusionWithInputs({x})[0];
  CHECK(x.use_count() == 1 && y.use_count() == 1);
}

// ---- what torch is asked for

TEST(a_view_shares_its_inputs_memory) {
  const FusionExecutorCache cache(define([] { return std::vector<Val*>{transpose(input(2))}; }));
  const at::Tensor x = sample({5, 4}).slice(0, 2);
  const at::Tensor y = cache.runFusionWithInputs({x})[0];
  CHECK(y.equal(x.t()) && y.data_ptr() == x.data_ptr());
}

TEST(an_update_writes_its_input_and_tells_autograd) {
  const FusionExecutorCache cache(define([] {
    TensorView* x = input(1);
    x->fusion()->aliasOutputToInput(neg(x), x, AllocationType::ReuseBuffer);
    return std::vector<Val*>{abs(x)};
  }));
  const at::Tensor before = sample({40});
  const at::Tensor x = before.clone();
  const int64_t version = x._version();
  const std::vector<at::Tensor> outputs = cache.runFusionWithInputs({x});
  CHECK(outputs.size() == 1 && outputs[0].equal(before.abs()));
  CHECK(x.equal(before.neg()) && x._version() > version);
}

TEST(matrix_products_run_between_kernels) {
  const FusionExecutorCache cache(define([] {
    TensorView* x = input(2);
    TensorView* weight = input(2);
    return std::vector<Val*>{matmul(relu(linear(x, weight, input(1))), weight)};
  }));
  const at::Tensor x = sample({4, 6});
  const at::Tensor weight = sample({5, 6});
  const at::Tensor bias = sample({5});
  const at::Tensor expected = x.matmul(weight.t()).add(bias).relu().matmul(weight);
  CHECK(is_close(cache.runFusionWithInputs({x, weight, bias})[0], expected));
}

TEST(random_numbers_follow_torchs_seed) {
  const FusionExecutorCache cache(
      define([] { return std::vector<Val*>{rand({IrBuilder::create<Val>(int64_t{4096})}, DataType::Float)}; }));
  at::manual_seed(1);
  const at::Tensor first = cache.runFusionWithInputs({})[0];
  CHECK(first.device() == device() && std::abs(first.mean().item<double>() - 0.5) < 0.03);
  CHECK(!cache.runFusionWithInputs({})[0].equal(first));
  at::manual_seed(1);
  CHECK(cache.runFusionWithInputs({})[0].equal(first));
}

TEST(implicit_draws_count_from_the_seed) {
  const FusionExecutorCache cache(define([] {
    Val* size = IrBuilder::create<Val>(int64_t{64});
    Val* seed = IrBuilder::create<Val>(int64_t{7});
    return std::vector<Val*>{rand({size}, DataType::Float),
                             rand({size}, DataType::Float, seed, scalar_input(DataType::Int))};
  }));
  at::manual_seed(7);
  for (const int offset : {0, 1, 2}) {
    const auto outputs = cache.runFusionWithInputs({offset});
    CHECK(outputs[0].equal(outputs[1]));
  }
}

TEST(without_tensor_inputs_the_device_is_the_outputs_or_else_the_current_one) {
  KernelExecutor executor;
  executor.compile(define([] { return std::vector<Val*>{iota(scalar_input(DataType::Int))}; }).get());
  const at::Tensor on_cpu = sample({4}).cpu().to(at::kLong);
  CHECK(executor.run({4}, {on_cpu})[0].is_same(on_cpu) && on_cpu[3].item<int64_t>() == 3);
  if (!at::hasCUDA()) return;
  const at::Device last(at::kCUDA, static_cast<c10::DeviceIndex>(at::getNumGPUs() - 1));
  const c10::DeviceGuard guard(last);
  CHECK(executor.run({4})[0].device() == last);
}

TEST(kernels_follow_earlier_work_on_torchs_stream) {
  const FusionExecutorCache cache(negation());
  c10::OptionalStreamGuard on_side_stream;
  if (at::hasCUDA())
    on_side_stream.reset_stream(c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(device()));
  const int64_t size = at::hasCUDA() ? 4096 : 8;
  const at::Tensor x = sample({size, size});
  // The first round compiles, which would hide a kernel that does not wait.
  for (const double value : {1, 2}) {
    x.matmul(x).matmul(x);
    x.fill_(value);
    CHECK(cache.runFusionWithInputs({x})[0].eq(-value).all().item<bool>());
  }
}

TEST(threads_share_an_executor) {
  const FusionExecutorCache cache(negation());
  std::vector<std::future<bool>> threads;
  for (const int64_t rows : {2, 2, 3, 3}) {
    threads.push_back(std::async(std::launch::async, [&cache, x = sample({rows, 8})] {
      return cache.runFusionWithInputs({x})[0].equal(x.neg());
    }));
  }
  for (std::future<bool>& thread : threads) CHECK(thread.get());
}

// ---- KernelExecutor

TEST(a_hand_schedule_runs_as_scheduled) {
  KernelExecutor executor;
  const at::Tensor x = sample({200});
  CHECK_ERROR(executor.run({x}), "call compile first");
  CHECK_ERROR(executor.compile(nullptr), "expected a fusion, but got null");
  CHECK(!executor.isCompiled());
  executor.compile(scheduled_negation().get(), {x});
  CHECK(executor.isCompiled());
  CHECK_CONTAINS(executor.kernelString(), "__launch_bounds__(64) nvfuser_scheduled");
  CHECK(executor.run({x})[0].equal(x.neg()));
  CHECK(executor.run({x.slice(0, 3, 70)})[0].equal(x.slice(0, 3, 70).neg()));
}

TEST(an_executor_that_was_moved_from_says_so) {
  const at::Tensor x = sample({200});
  KernelExecutor executor;
  executor.compile(scheduled_negation().get());
  const KernelExecutor moved = std::move(executor);
  CHECK(!executor.isCompiled() && moved.run({x})[0].equal(x.neg()));
  CHECK_ERROR(executor.run({x}), "call compile first");
  FusionExecutorCache cache(negation(1));
  const FusionExecutorCache moved_cache = std::move(cache);
  CHECK_ERROR(cache.runFusionWithInputs({x}), "has been moved from");
}

TEST(a_caches_fusion_is_edited_until_it_first_runs) {
  const FusionExecutorCache cache(negation());
  const FusionGuard guard(cache.fusion());
  cache.fusion()->addOutput(abs(cache.fusion()->inputs()[0]));
  const at::Tensor x = sample({3, 5});
  CHECK(cache.runFusionWithInputs({x}).at(1).equal(x.abs()));
}

TEST(a_cache_plans_unless_told_not_to) {
  const at::Tensor x = sample({200});
  for (const bool auto_schedule : {true, false}) {
    const FusionExecutorCache cache(scheduled_negation(), 0, auto_schedule);
    CHECK(cache.runFusionWithInputs({x})[0].equal(x.neg()));
    CHECK_CONTAINS(cache.getMostRecentCode(), auto_schedule ? "nvfuser_pointwise" : "nvfuser_scheduled");
  }
}

TEST(launch_constraints_are_checked_against_a_hand_schedule) {
  const at::Tensor x = sample({200});
  KernelExecutor executor;
  executor.compile(scheduled_negation().get(), {x}, LaunchParams(4, -1, -1, 64, 1));
  CHECK(executor.run({x})[0].equal(x.neg()));
  CHECK_ERROR(executor.run({sample({300})}), "gdimx is 4, but the schedule makes it 5");
  CHECK_EQ(executor.run({sample({300})}, LaunchParams(5))[0].numel(), 300);
  CHECK_ERROR(executor.run({x}, {}, LaunchParams(-1, -1, -1, 32, 2)), "bdimx is 32, but the schedule makes it 64");
}

TEST(a_schedulers_parameters_take_effect) {
  const std::unique_ptr<Fusion> fusion = define([] { return std::vector<Val*>{neg(input(1, DataType::Float, true))}; });
  const at::Tensor x = sample({8192});
  const auto params = SchedulerEntry::scheduleWith(fusion.get(), SchedulerType::PointWise, {x});
  KernelExecutor executor;
  executor.compile(fusion.get(), {x}, params->lparams);
  CHECK(executor.run({x}, params->lparams)[0].equal(x.neg()));
  CHECK_CONTAINS(executor.kernelString(), "store_vector<4>");

  params->as<PointwiseParams>()->vectorization_factor = 2;
  params->cparams.index_type = DataType::Int;
  SchedulerEntry::schedule(fusion.get(), params.get());
  executor.compile(fusion.get(), {x}, params->lparams);
  CHECK(executor.run({x})[0].equal(x.neg()));
  CHECK_CONTAINS(executor.kernelString(), "store_vector<2>");
  CHECK_CONTAINS(executor.kernelString(), "using Index = int64;");

  CHECK_ERROR(executor.run({x}, LaunchParams(12345)), "gdimx");
}

TEST(compile_params_take_effect) {
  const at::Tensor x = sample({200});
  KernelExecutor executor;
  executor.compile(scheduled_negation().get(), {x}, {}, {.maxrregcount = 32});
  CHECK(executor.run({x})[0].equal(x.neg()));
  CHECK_CONTAINS(executor.kernelString(), "__maxnreg__(32)");
  CHECK(executor.run({x}, {}, {}, {.index_type = DataType::Int})[0].equal(x.neg()));
  CHECK_CONTAINS(executor.kernelString(), "using Index = int64;");
  CHECK_CONTAINS(printed_by([&] { executor.run({x}, {}, {}, {.enable_ptxas_verbose = true}); }), "64 threads");
  CHECK_ERROR(executor.run({x}, {}, {}, {.index_type = DataType::Float}), "index_type: expected Int32 or Int");
  CHECK_ERROR(executor.run({x}, {}, {}, {.maxrregcount = 256}), "maxrregcount: expected 24 to 255, but got 256");
}

TEST(an_index_type_that_is_too_narrow_is_refused) {
  const FusionExecutorCache cache(
      define([] { return std::vector<Val*>{sum(iota(scalar_input(DataType::Int)), {0})}; }));
  CHECK_EQ(cache.runFusionWithInputs({100}, DataType::Int32)[0].item<int64_t>(), 4950);
  CHECK_ERROR(cache.runFusionWithInputs({int64_t{1} << 32}, DataType::Int32), "too large for Int32");
}

TEST(given_outputs_are_filled_and_returned) {
  KernelExecutor executor;
  executor.compile(scheduled_negation().get());
  const at::Tensor x = sample({100});
  // The kernel writes the first itself; the others are copied.
  for (const at::Tensor& given : {sample({100}), sample({101}).slice(0, 1), sample({100, 2}).select(1, 0)}) {
    const int64_t version = given._version();
    CHECK(executor.run({x}, {given})[0].is_same(given));
    CHECK(given.equal(x.neg()) && given._version() > version);
  }
}

TEST(an_inference_tensor_is_filled_whatever_its_layout) {
  KernelExecutor executor;
  executor.compile(scheduled_negation().get());
  const at::Tensor x = sample({100});
  const auto made_for_inference = [] {
    const c10::InferenceMode mode;
    return std::vector{sample({100}), sample({100, 2}).select(1, 0)};
  };
  for (const at::Tensor& given : made_for_inference()) CHECK(executor.run({x}, {given})[0].equal(x.neg()));
}

TEST(given_outputs_that_cannot_hold_the_results_are_refused) {
  KernelExecutor executor;
  executor.compile(scheduled_negation().get());
  const at::Tensor x = sample({100});
  CHECK_ERROR(executor.run({x}, {sample({99})}), "output 0: expected a Float tensor of sizes [100]");
  CHECK_ERROR(executor.run({x}, {x.to(at::kHalf)}), "but got a Half tensor");
  CHECK_ERROR(executor.run({x}, {sample({100}), sample({100})}), "expected 1 outputs or none, but got 2");
  CHECK_ERROR(executor.run({x}, {x}), "output 0 overlaps input 0");
  CHECK_ERROR(executor.run({x}, {sample({1}).expand({100})}), "output 0 overlaps itself");
  CHECK_ERROR(executor.run({x}, {sample({100})._neg_view()}), "output 0 is a negated or conjugated view");
}

}  // namespace
}  // namespace nvfuser

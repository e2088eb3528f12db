#pragma once

// What the core asks of torch. It is compiled in the user's build, so that the library is free of torch's ABI, and it
// includes nothing of CUDA, so that it needs no toolkit.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/linear.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <mutex>

#include "aten/data_types.h"
#include "driver/capture.h"
#include "driver/kernel_arguments.h"

namespace nvfuser::detail {

/// A handle is a counted reference to a c10::TensorImpl.
class AtenHost final : public TensorHost {
 public:
  static AtenHost& instance() {
    // It is never destroyed, since static tensors may outlive it.
    static auto* host = new AtenHost();
    return *host;
  }

  static at::Tensor tensorOf(void* handle) { return at::Tensor(Reference::reclaim_copy(implOf(handle))); }

  TensorDescription describe(void* handle) override {
    const at::Tensor given = tensorOf(handle);
    if (!given.defined()) throw Error("expected a tensor, but got an undefined one");
    if (!(given.is_cuda() || given.is_cpu()) || given.layout() != at::kStrided || given.is_nested()) {
      throw Error(c10::str("expected a dense tensor on the CPU or a CUDA device, but got a ",
                           given.is_nested() ? "nested " : "", given.toString(), " on ", given.device()));
    }
    const DataType dtype = aten_to_data_type(given.scalar_type());
    // Its data alone would lack these lazy flags.
    const bool is_lazy = given.is_neg() || given.is_conj() || given._is_zerotensor();
    if (!given._is_zerotensor()) requireStored(given);
    const at::Tensor tensor = is_lazy ? resolved(given) : given;
    void* data = dataOf(tensor);
    if (tensor.numel() > 0 && !data) throw Error("expected a tensor with data, but this one has none");
    if (reinterpret_cast<uintptr_t>(data) % tensor.itemsize() != 0)
      throw Error("expected data that is aligned to the size of an element");
    return {dtype,
            tensor.sizes().size(),
            tensor.sizes().data(),
            tensor.strides().data(),
            data,
            tensor.is_cpu() ? kCpu : tensor.device().index(),
            is_lazy ? own(tensor) : HostTensor()};
  }

  void copy(void* from, void* to) override {
    // Kernels write inference tensors in any mode, so this does too.
    const c10::InferenceMode mode(implOf(to)->is_inference() || c10::InferenceMode::is_enabled());
    const c10::NoGradGuard no_grad;
    tensorOf(to).copy_(tensorOf(from));
    // The caller may have switched off the dispatch key through which `copy_` moves the version.
    mark_written(to);
  }

  int default_device() override {
    return at::hasCUDA() ? c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice().index() : kCpu;
  }

  HostTensor allocate(const TensorLayout& layout, int device) override {
    return ownWithData(empty(layout, deviceAt(device)));
  }

  HostTensor view(void* base, const TensorLayout& layout, int64_t offset) override {
    const at::Tensor tensor = tensorOf(base).detach();
    return own(tensor.as_strided(layout.sizes, layout.strides, tensor.storage_offset() + offset));
  }

  HostTensor share(void* handle) override { return own(tensorOf(handle)); }

  void release(void* handle) override { Reference::reclaim(implOf(handle)).reset(); }

  void* current_stream(int device) override {
    if (device == kCpu) return nullptr;
    // This is one of torch's stable C functions. It is looked up, because a CPU build has none to link against.
    static const auto lookup = [] {
      void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
      void* function = dlsym(library ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream");
      if (!function) throw Error("torch's CUDA library is not loaded: link libtorch with -Wl,--no-as-needed");
      return reinterpret_cast<int32_t (*)(int32_t, void**)>(function);
    }();
    void* stream = nullptr;
    if (lookup(device, &stream) != 0) throw Error(c10::str("torch could not give the stream of cuda:", device));
    return stream;
  }

  bool is_deterministic() override { return at::globalContext().deterministicAlgorithms(); }

  bool is_out_of_memory(const std::exception& error) override {
    return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr;
  }

  void mark_written(void* handle) override {
    if (!implOf(handle)->is_inference()) implOf(handle)->bump_version();
  }

  std::vector<HostTensor> call_library(const std::string& name, const std::vector<LibraryOperand>& operands,
                                       const std::vector<TensorLayout>& results) override {
    const c10::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    std::vector<at::Tensor> tensors;
    for (const LibraryOperand& operand : operands) {
      if (operand.handle) tensors.push_back(tensorOf(operand.handle));
    }
    std::vector<HostTensor> made;
    try {
      made.push_back(ownWithData(laidOut(name, product(name, tensors), results[0])));
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error& error) {
      throw Error(name + ": " + error.what_without_backtrace());
    }
    return made;
  }

  GeneratorState reserve_random_draws(int device, int64_t draws) override {
    if (device == kCpu) return reserveOnCpu(draws);
    GeneratorState state;
    if (is_capturing(current_stream(device))) {
      // Numbers would be frozen into the graph, while torch's own draws are fresh at every replay.
      const at::Tensor words = empty({DataType::Int, {2}, {1}, nullptr}, deviceAt(device));
      if (draws > 0) words.random_();
      state.seed.tensor = ownWithData(words.select(0, 0));
      state.offset.tensor = ownWithData(words.select(0, 1));
      return state;
    }
    constexpr uint64_t kWordsPerDraw = 4;  // torch's offset counts the words of a Philox block
    at::Generator generator = at::globalContext().defaultGenerator(deviceAt(device));
    const std::scoped_lock lock(generator.mutex());
    const uint64_t used = generator.get_offset();
    // A second Generator shares the state. Setting the default one would make cuDNN rebuild its RNN dropout state.
    generator.graphsafe_get_state().set_offset(used + kWordsPerDraw * static_cast<uint64_t>(draws));
    state.seed.number = static_cast<int64_t>(generator.current_seed());
    state.offset.number = static_cast<int64_t>(used / kWordsPerDraw);
    return state;
  }

 private:
  static at::Tensor resolved(const at::Tensor& lazy) {
    if (lazy._is_zerotensor()) return lazy.new_empty_strided(lazy.sizes(), lazy.strides()).zero_();
    return lazy.detach().resolve_neg().resolve_conj();
  }

  static void requireStored(const at::Tensor& tensor) {
    if (tensor.numel() == 0 || !dataOf(tensor)) return;
    int64_t last = 0;
    for (int64_t axis = 0; axis < tensor.dim(); ++axis) last += (tensor.size(axis) - 1) * tensor.stride(axis);
    const int64_t needed = (last + 1) * tensor.element_size();
    const auto stored =
        static_cast<int64_t>(tensor.storage().nbytes()) - tensor.storage_offset() * tensor.element_size();
    if (stored >= needed) return;
    throw Error(c10::str("sizes ", tensor.sizes(), " with strides ", tensor.strides(), " need ", needed,
                         " bytes, but its storage has been cut to ", std::max<int64_t>(stored, 0)));
  }

  using Reference = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  static c10::TensorImpl* implOf(void* handle) { return static_cast<c10::TensorImpl*>(handle); }

  static c10::Device deviceAt(int device) {
    return device == kCpu ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(device));
  }

  /// Returns null for a tensor that only stands for one with data, such as a fake one.
  static void* dataOf(const at::Tensor& tensor) {
    try {
      return tensor.has_storage() && !tensor._is_zerotensor() && tensor.storage().data() ? tensor.data_ptr() : nullptr;
    } catch (const c10::Error&) {
      return nullptr;
    }
  }

  /// The CPU's generator has no offset, so one is read off its state, exactly as nvfuser/_random.py does.
  static GeneratorState reserveOnCpu(int64_t draws) {
    const auto batch_of = [](const at::mt19937& engine) {
      const at::mt19937_data_pod data = engine.data();
      return int64_t{data.state_[0]} << 16 ^ data.state_[1];
    };
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const std::scoped_lock lock(generator.mutex());
    auto* twister = generator.get<at::CPUGeneratorImpl>();
    const at::mt19937 now = twister->engine();
    for (int64_t draw = 0; draw < draws; ++draw) twister->random();

    at::mt19937 fresh(now.seed());
    const int64_t seeded = batch_of(fresh);
    fresh();
    const int64_t batch = batch_of(now);
    GeneratorState state;
    state.seed.number = static_cast<int64_t>(now.seed());
    state.offset.number = (batch == seeded || batch == batch_of(fresh) ? 0 : batch << 14) + now.data().next_;
    return state;
  }

  static at::Tensor empty(const TensorLayout& layout, c10::Device device) {
    return at::empty_strided(layout.sizes, layout.strides, at::dtype(data_type_to_aten(layout.dtype)).device(device));
  }

  static at::Tensor product(const std::string& name, const std::vector<at::Tensor>& x) {
    if (name == "matmul") return x[0].matmul(x[1]);
    if (name != "linear")
      throw Error(name + " runs from Python alone: from C++, torch is asked only for matmul and linear");
    if (x.size() == 2) return at::linear(x[0], x[1]);
    // With a vector for a weight, torch takes a bias only for some ranks of the input.
    return x[1].dim() == 1 ? x[0].matmul(x[1]).add(x[2]) : at::linear(x[0], x[1], x[2]);
  }

  static at::Tensor laidOut(const std::string& name, const at::Tensor& result, const TensorLayout& layout) {
    constexpr uintptr_t kAlignment = 16;
    if (!result.sizes().equals(layout.sizes)) {
      throw Error(c10::str(name, ": the operands' shapes give ", result.sizes(), ", where ",
                           c10::IntArrayRef(layout.sizes), " was expected"));
    }
    const bool fits =
        result.strides().equals(layout.strides) && reinterpret_cast<uintptr_t>(dataOf(result)) % kAlignment == 0;
    return fits ? result : empty(layout, result.device()).copy_(result);
  }

  HostTensor own(at::Tensor tensor, void* data = nullptr) { return {{tensor.unsafeReleaseTensorImpl(), {this}}, data}; }

  HostTensor ownWithData(at::Tensor tensor) {
    void* data = dataOf(tensor);
    if (tensor.numel() > 0 && !data) throw Error("torch made a tensor with no data; is a dispatch mode active?");
    return own(std::move(tensor), data);
  }
};

}  // namespace nvfuser::detail

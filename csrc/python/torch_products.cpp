#include "python/torch_products.h"

#include <array>

#include "support/shared_library.h"

namespace nvfuser::python {
namespace {

// The declarations are those of torch/csrc/inductor/aoti_torch/c/shim.h, with void* for each handle.
using Status = int32_t;
using Code = int32_t();

template <class Function>
Function* shim(const char* library_name, const std::string& name) {
  void* library = dlopen(library_name, RTLD_NOW | RTLD_NOLOAD);
  NVF_REQUIRE(library, "torch has not loaded {}", library_name);
  Function* function = nullptr;
  resolve(library, library_name, ("aoti_torch_" + name).c_str(), function);
  return function;
}

constexpr const char* kCpuLibrary = "libtorch_cpu.so";
constexpr const char* kCudaLibrary = "libtorch_cuda.so";

struct Tensors {
  using FromBlob = Status(void* data, int64_t rank, const int64_t* sizes, const int64_t* strides, int64_t offset,
                          int32_t dtype, int32_t device_type, int32_t device_index, void** made);

  FromBlob* from_blob = shim<FromBlob>(kCpuLibrary, "create_tensor_from_blob");
  Status (*destroy)(void*) = shim<Status(void*)>(kCpuLibrary, "delete_tensor_object");
  std::array<std::pair<DataType, int32_t>, 4> dtypes = {coded(DataType::BFloat16), coded(DataType::Half),
                                                        coded(DataType::Float), coded(DataType::Double)};

  static std::pair<DataType, int32_t> coded(DataType dtype) {
    return {dtype, shim<Code>(kCpuLibrary, std::string("dtype_") + typeInfo(dtype).torch_name)()};
  }

  int32_t code_of(DataType dtype) const {
    for (const auto& [each, code] : dtypes) {
      if (each == dtype) return code;
    }
    NVF_UNREACHABLE();
  }
};

struct Products {
  using Plain = Status(void* out, void* a, void* b);
  using Added = Status(void* out, void* bias, void* a, void* b, double beta, double alpha);

  Products(const char* library, const std::string& device)
      : device_type(shim<Code>(kCpuLibrary, "device_type_" + device)()),
        mm(shim<Plain>(library, device + "_mm_out")),
        bmm(shim<Plain>(library, device + "_bmm_out")),
        addmm(shim<Added>(library, device + "_addmm_out")) {}

  int32_t device_type;
  Plain* mm;
  Plain* bmm;
  Added* addmm;
};

const Products& products_on(int device) {
  if (device == Argument::kCpu) {
    static const Products on_cpu(kCpuLibrary, "cpu");
    return on_cpu;
  }
  static const Products on_cuda(kCudaLibrary, "cuda");
  return on_cuda;
}

}  // namespace

bool TorchProduct::run(std::span<char* const> buffers, int device) const {
  static const Tensors tensors;
  const Products& products = products_on(device);
  std::array<void*, 4> handles{};
  Status status = 0;
  for (size_t i = 0; status == 0 && i < matrices.size(); ++i) {
    const auto& [place, layout] = matrices[i];
    status = tensors.from_blob(buffers[place.buffer] + place.offset, std::ssize(layout.sizes), layout.sizes.data(),
                               layout.strides.data(), 0, tensors.code_of(layout.dtype), products.device_type, device,
                               &handles.at(i));
  }
  if (status == 0) {
    const auto [out, first, second, third] = handles;
    status = name == "addmm" ? products.addmm(out, first, second, third, 1, 1)
                             : (name == "bmm" ? products.bmm : products.mm)(out, first, second);
  }
  for (void* handle : handles) {
    if (handle) tensors.destroy(handle);
  }
  return status == 0;
}

std::shared_ptr<void> on_stream(void* stream, int device) {
  static auto* const enter = shim<Status(void*, int32_t, void**)>(kCudaLibrary, "create_cuda_stream_guard");
  static auto* const leave = shim<Status(void*)>(kCudaLibrary, "delete_cuda_stream_guard");
  void* guard = nullptr;
  NVF_REQUIRE(enter(stream, device, &guard) == 0, "torch could not change its stream");
  return {guard, leave};
}

}  // namespace nvfuser::python

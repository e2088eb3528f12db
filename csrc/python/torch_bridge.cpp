#include "python/torch_bridge.h"

#include <unistd.h>

#include <algorithm>

#include "graph/overlap.h"
#include "runtime/program.h"
#include "support/require.h"

namespace nvfuser::python {
namespace {

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

bool holds(py::handle predicate, py::handle tensor) {
  return checked(PyObject_CallOneArg(predicate.ptr(), tensor.ptr())).ptr() == Py_True;
}

bool is_list(py::handle object) { return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr()); }

std::span<PyObject*> items(py::handle list) {
  return {PySequence_Fast_ITEMS(list.ptr()), static_cast<size_t>(PySequence_Fast_GET_SIZE(list.ptr()))};
}

std::string type_name(py::handle object) { return Py_TYPE(object.ptr())->tp_name; }

DataType from_dlpack(DLDataType type) {
  using enum DataType;
  const auto with_bits = [&](std::initializer_list<DataType> choices) {
    const auto* found = std::ranges::find(choices, type.bits * type.lanes / 8, dataTypeSize);
    return found == choices.end() ? Null : *found;
  };
  switch (type.code) {
    case kDLFloat:
      return with_bits({Float, Half, Double});
    case kDLBfloat:
      return BFloat16;
    case kDLInt:
      return with_bits({Int, Int32, Short, Char});
    case kDLUInt:
      return with_bits({Byte, UInt64});
    case kDLBool:
      return Bool;
    case kDLComplex:
      return with_bits({ComplexFloat, ComplexDouble});
    case kDLFloat8_e4m3fn:
      return Float8_e4m3fn;
    case kDLFloat8_e5m2:
      return Float8_e5m2;
    case kDLFloat8_e8m0fnu:
      return Float8_e8m0fnu;
    default:
      return Null;
  }
}

int64_t ask(py::handle method, py::handle object) {
  return checked(PyObject_CallOneArg(method.ptr(), object.ptr())).cast<int64_t>();
}

/// A copy without a lazy flag, whose expanded axes stay so.
py::object resolved(py::object tensor, const char* resolve) {
  const py::object sizes = tensor.attr("shape");
  for (int axis = 0; const int64_t stride : tensor.attr("stride")().cast<Shape>()) {
    if (stride == 0 && sizes[py::int_(axis)].cast<int64_t>() > 1) tensor = tensor.attr("narrow")(axis, 0, 1);
    ++axis;
  }
  return tensor.attr(resolve)().attr("expand")(sizes);
}

py::tuple as_tuple(const Shape& numbers) { return {py::cast(numbers)}; }

}  // namespace

std::optional<PolymorphicValue> to_number(py::handle object) {
  PyObject* raw = object.ptr();
  if (PyBool_Check(raw)) return raw == Py_True;
  if (PyFloat_Check(raw)) return PyFloat_AS_DOUBLE(raw);
  if (PyComplex_Check(raw)) return std::complex(PyComplex_RealAsDouble(raw), PyComplex_ImagAsDouble(raw));
  if (PyLong_Check(raw)) {
    int overflow = 0;
    const int64_t integer = PyLong_AsLongLongAndOverflow(raw, &overflow);
    NVF_REQUIRE(overflow == 0, "expected an integer that fits in 64 bits, but got {}", std::string(py::str(object)));
    return integer;
  }
  if (type_name(object).starts_with("numpy.") && !PySequence_Check(raw) && py::hasattr(object, "item")) {
    const py::object plain = object.attr("item")();
    if (!type_name(plain).starts_with("numpy.")) return to_number(plain);
  }
  return std::nullopt;
}

TorchBridge::TorchBridge()
    : torch_(py::module_::import("torch")),
      tensor_type_(torch_.attr("Tensor")),
      empty_strided_(torch_.attr("empty_strided")),
      quick_empty_strided_(
          py::getattr(torch_.attr("_C").attr("_dynamo").attr("guards"), "_empty_strided_cuda", py::none())),
      is_neg_(tensor_type_.attr("is_neg")),
      is_conj_(tensor_type_.attr("is_conj")),
      storage_(tensor_type_.attr("untyped_storage")),
      storage_offset_(tensor_type_.attr("storage_offset")),
      storage_bytes_(torch_.attr("UntypedStorage").attr("nbytes")),
      is_grad_enabled_(torch_.attr("is_grad_enabled")),
      forward_ad_(py::module_::import("torch.autograd.forward_ad")),
      increment_version_(torch_.attr("_C").attr("_increment_version")) {
  const py::object table = py::getattr(tensor_type_, "__dlpack_c_exchange_api__", py::none());
  NVF_REQUIRE(PyCapsule_IsValid(table.ptr(), "dlpack_exchange_api"), "nvfuser needs torch 2.10 or later, but found {}",
              std::string(py::str(torch_.attr("__version__"))));
  exchange_ = static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(table.ptr(), "dlpack_exchange_api"));
  NVF_REQUIRE(exchange_->header.version.major == DLPACK_MAJOR_VERSION,
              "this torch speaks DLPack {}, but nvfuser was built for {}", exchange_->header.version.major,
              DLPACK_MAJOR_VERSION);
  NVF_REQUIRE(exchange_->dltensor_from_py_object_no_sync, "this torch does not lend its tensors through DLPack");
  for (const DataTypeInfo& info : dataTypes()) dtypes_.push_back(torch_.attr(info.torch_name));
}

TorchBridge& TorchBridge::instance() {
  // Never destroyed: by then the interpreter would be gone. The GIL guards it.
  static TorchBridge* bridge = nullptr;
  if (!bridge) bridge = new TorchBridge();
  return *bridge;
}

DataType TorchBridge::dtype_of(py::handle tensor, size_t position) const {
  const py::object dtype = tensor.attr("dtype");
  const auto found = std::ranges::find_if(dtypes_, [&](const py::object& known) { return known.is(dtype); });
  NVF_REQUIRE(found != dtypes_.end(), "input {}: nvfuser has no data type for {}", position,
              std::string(py::str(dtype)));
  return static_cast<DataType>(found - dtypes_.begin());
}

py::object TorchBridge::zeros_like(py::handle tensor, const Argument& layout) const {
  const Footprint span(layout);
  const py::object flat =
      torch_.attr("zeros")((span.end - span.begin) / dataTypeSize(layout.dtype),
                           py::arg("dtype") = tensor.attr("dtype"), py::arg("device") = tensor.attr("device"));
  return flat.attr("as_strided")(tensor.attr("shape"), tensor.attr("stride")());
}

Argument TorchBridge::read_tensor(py::object& tensor, size_t position) const {
  DLTensor view{};
  if (exchange_->dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) {
    const py::error_already_set cause;
    dtype_of(tensor, position);
    NVF_REQUIRE(!tensor.attr("is_nested").cast<bool>(), "input {}: expected a dense tensor, but got a nested one",
                position);
    const std::string reason = py::str(cause.value());
    fail("input {}: expected a dense tensor on the CPU or a CUDA device, but got one with layout {} on {} ({})",
         position, std::string(py::str(tensor.attr("layout"))), std::string(py::str(tensor.attr("device"))),
         reason.substr(0, reason.find('\n')));
  }
  NVF_REQUIRE(view.device.device_type == kDLCUDA || view.device.device_type == kDLCPU,
              "input {}: expected a tensor on the CPU or a CUDA device, but got one on {}", position,
              std::string(py::str(tensor.attr("device"))));
  const auto rank = static_cast<size_t>(view.ndim);
  const DataType dtype = from_dlpack(view.dtype);
  const Argument argument{.is_tensor = true,
                          .dtype = dtype == DataType::Null ? dtype_of(tensor, position) : dtype,
                          .sizes = {view.shape, rank},
                          .strides = {view.strides, rank},
                          .data = static_cast<char*>(view.data) + view.byte_offset,
                          .device = view.device.device_type == kDLCPU ? Argument::kCpu : view.device.device_id,
                          .has_address = true,
                          .handle = tensor.ptr()};
  if (product(argument.sizes) == 0) return argument;
  const int64_t element = dataTypeSize(argument.dtype);
  const int64_t offset = ask(storage_offset_, tensor) * element;
  // A view of a storage that has no memory, as FSDP leaves them, has its offset for an address.
  if (!argument.data || reinterpret_cast<int64_t>(argument.data) == offset) {
    NVF_REQUIRE(tensor.attr("_is_zerotensor")().cast<bool>(),
                "input {}: expected a tensor with data, but this {} has none", position, type_name(tensor));
    tensor = zeros_like(tensor, argument);
    return read_tensor(tensor, position);
  }
  check_storage(position, argument,
                ask(storage_bytes_, checked(PyObject_CallOneArg(storage_.ptr(), tensor.ptr()))) - offset);
  // DLPack hands over the data without these lazy flags.
  const bool is_negated = holds(is_neg_, tensor);
  if (is_negated || (view.dtype.code == kDLComplex && holds(is_conj_, tensor))) {
    tensor = resolved(tensor, is_negated ? "resolve_neg" : "resolve_conj");
    return read_tensor(tensor, position);
  }
  // A tensor that is mapped from a file may start anywhere.
  if (argument.alignment() < element) {
    const py::object storage = tensor.attr("untyped_storage")().attr("clone")();
    tensor = tensor.attr("new_empty")(0).attr("set_")(storage, tensor.attr("storage_offset")(), tensor.attr("shape"),
                                                      tensor.attr("stride")());
    return read_tensor(tensor, position);
  }
  return argument;
}

Arguments TorchBridge::read_each(py::handle inputs,
                                 const std::function<Argument(py::object&, size_t)>& read_tensor) const {
  if (!is_list(inputs)) throw py::type_error("inputs must be a list or a tuple, but got " + type_name(inputs));
  Arguments arguments;
  arguments.owners.reserve(PySequence_Fast_GET_SIZE(inputs.ptr()));
  for (PyObject* input : items(inputs)) {
    for (PyObject* item : is_list(input) ? items(input) : std::span(&input, 1)) {
      arguments.owners.push_back(py::reinterpret_borrow<py::object>(item));
    }
  }
  arguments.values.reserve(arguments.owners.size());
  for (py::object& input : arguments.owners) {
    const size_t position = arguments.values.size();
    if (PyObject_TypeCheck(input.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()))) {
      const py::object given = input;
      arguments.values.push_back(read_tensor(input, position));
      arguments.values.back().is_copy = !input.is(given);
    } else if (const std::optional<PolymorphicValue> number = to_number(input)) {
      arguments.values.push_back({.scalar = *number});
    } else {
      throw py::type_error(
          fmt::format("input {}: expected a tensor or a number, but got {}", position, type_name(input)));
    }
  }
  return arguments;
}

Arguments TorchBridge::read(py::handle inputs) const {
  return read_each(inputs, [this](py::object& tensor, size_t position) { return read_tensor(tensor, position); });
}

bool TorchBridge::autograd_is_watching(py::handle inputs) const {
  if (py::getattr(forward_ad_, current_level_).cast<int>() >= 0) return true;
  if (!is_list(inputs) || checked(PyObject_CallNoArgs(is_grad_enabled_.ptr())).ptr() != Py_True) return false;
  const auto requires_grad = [&](PyObject* item) {
    return PyObject_TypeCheck(item, reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) &&
           py::getattr(item, requires_grad_).ptr() == Py_True;
  };
  return std::ranges::any_of(items(inputs), [&](PyObject* input) {
    return is_list(input) ? std::ranges::any_of(items(input), requires_grad) : requires_grad(input);
  });
}

Arguments TorchBridge::describe(py::handle inputs, std::vector<Shape>& storage) const {
  return read_each(inputs, [&](py::object& tensor, size_t position) {
    const DataType dtype = dtype_of(tensor, position);
    const auto offset = tensor.attr("storage_offset")().cast<uintptr_t>() * dataTypeSize(dtype);
    return Argument{.is_tensor = true,
                    .dtype = dtype,
                    .sizes = storage.emplace_back(tensor.attr("shape").cast<Shape>()),
                    .strides = storage.emplace_back(tensor.attr("stride")().cast<Shape>()),
                    .data = reinterpret_cast<void*>(offset)};  // NOLINT(performance-no-int-to-ptr): for its alignment
  });
}

int TorchBridge::device_without_tensors(std::optional<int> requested) const {
  const py::object cuda = torch_.attr("cuda");
  const bool has_gpu = cuda.attr("is_available")().cast<bool>();
  const int device = requested.value_or(has_gpu ? 0 : Argument::kCpu);
  NVF_REQUIRE(has_gpu || device == Argument::kCpu, "device is cuda:{}, but torch finds no GPU", device);
  if (device != Argument::kCpu) cuda.attr("init")();
  return device;
}

HostTensor TorchBridge::own(py::object tensor, void* data) { return {{tensor.release().ptr(), {this}}, data}; }

py::handle TorchBridge::prepared(const TensorLayout& layout) const {
  if (!layout.prepared) {
    py::tuple call =
        py::make_tuple(as_tuple(layout.sizes), as_tuple(layout.strides), dtypes_[static_cast<size_t>(layout.dtype)]);
    layout.prepared = {call.release().ptr(), [](void* tuple) { Py_DECREF(static_cast<PyObject*>(tuple)); }};
  }
  return static_cast<PyObject*>(layout.prepared.get());
}

HostTensor TorchBridge::allocate(const TensorLayout& layout, int device) {
  const auto call = py::reinterpret_borrow<py::tuple>(prepared(layout));
  py::object tensor;
  DLTensor view{};
  const auto take = [&](py::object made) {
    tensor = std::move(made);
    if (exchange_->dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) throw py::error_already_set();
  };
  if (device != Argument::kCpu && !quick_empty_strided_.is_none())
    take(checked(PyObject_Call(quick_empty_strided_.ptr(), call.ptr(), nullptr)));
  // Torch puts off a change of its current device until that has a context, so it may not be the driver's.
  if (!tensor || view.device.device_id != device) {
    const py::object where = device == Argument::kCpu ? py::str("cpu") : py::str(fmt::format("cuda:{}", device));
    take(empty_strided_(call[0], call[1], py::arg("dtype") = call[2], py::arg("device") = where));
  }
  NVF_REQUIRE(view.data || product(layout.sizes) == 0, "torch allocated a {} with no data; is a dispatch mode active?",
              type_name(tensor));
  return own(std::move(tensor), static_cast<char*>(view.data) + view.byte_offset);
}

HostTensor TorchBridge::view(void* base, const TensorLayout& layout, int64_t offset) {
  const py::object tensor = py::handle(static_cast<PyObject*>(base)).attr("detach")();
  offset += tensor.attr("storage_offset")().cast<int64_t>();
  return own(tensor.attr("as_strided")(as_tuple(layout.sizes), as_tuple(layout.strides), offset));
}

HostTensor TorchBridge::share(void* handle) {
  return own(py::reinterpret_borrow<py::object>(static_cast<PyObject*>(handle)));
}

void TorchBridge::release(void* handle) { Py_DECREF(static_cast<PyObject*>(handle)); }

void* TorchBridge::current_stream(int device) {
  void* stream = nullptr;
  if (device != Argument::kCpu && exchange_->current_work_stream(kDLCUDA, device, &stream) != 0)
    throw py::error_already_set();
  return stream;
}

// Through no Python function, in which a pending Ctrl-C would be raised first.
void TorchBridge::mark_written(void* handle) {
  increment_version_(py::make_tuple(py::handle(static_cast<PyObject*>(handle))));
}

std::vector<HostTensor> TorchBridge::call_library(const std::string& name, const std::vector<LibraryOperand>& operands,
                                                  const std::vector<TensorLayout>& results) {
  if (!call_library_) call_library_ = py::module_::import("nvfuser._library").attr("call");
  py::list given;
  py::list layouts;
  for (const LibraryOperand& operand : operands) {
    given.append(operand.handle ? py::reinterpret_borrow<py::object>(static_cast<PyObject*>(operand.handle))
                                : py::cast(operand.number));
  }
  for (const TensorLayout& layout : results) layouts.append(prepared(layout));
  std::vector<HostTensor> tensors;
  for (const py::handle returned : call_library_(name, given, layouts)) {
    auto tensor = py::reinterpret_borrow<py::object>(returned);
    const Argument made = read_tensor(tensor, tensors.size());
    NVF_ENSURE(tensors.size() < results.size() && has_layout(made, results[tensors.size()]));
    tensors.push_back(own(std::move(tensor), made.data));
  }
  NVF_ENSURE(tensors.size() == results.size());
  return tensors;
}

GeneratorState TorchBridge::reserve_random_draws(int device, int64_t draws) {
  if (!next_random_state_) next_random_state_ = py::module_::import("nvfuser._random").attr("next_state");
  Arguments state = read(next_random_state_(device, draws));
  const auto word = [&](size_t i) -> GeneratorWord {
    const Argument& value = state.values[i];
    if (value.is_tensor) return {.tensor = own(std::move(state.owners[i]), value.data)};
    return {.number = std::get<int64_t>(value.scalar)};
  };
  return {word(0), word(1)};
}

void TorchBridge::while_unlocked(const std::function<void()>& work) {
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    // Python is exiting, and ends this daemon thread by unwinding it, which would free objects without the GIL.
    while (true) pause();
  }
  if (failure) std::rethrow_exception(failure);
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void TorchBridge::show_progress(size_t done, size_t total) {
  py::module_::import("nvfuser._messages").attr("show_progress")(done, total);
}

void TorchBridge::log(LogLevel level, const std::string& message) {
  const py::object logger = py::module_::import("nvfuser._messages").attr("logger");
  // It may hold a path, which need not be UTF-8.
  logger.attr(level == LogLevel::Warning ? "warning" : "info")("%s",
                                                               checked(PyUnicode_DecodeFSDefault(message.c_str())));
}

}  // namespace nvfuser::python

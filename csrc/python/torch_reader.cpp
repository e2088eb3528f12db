#include "python/torch_reader.h"

#include <algorithm>

#include "graph/overlap.h"
#include "support/require.h"

namespace nvfuser::python {
namespace {

bool holds(py::handle predicate, py::handle tensor) {
  return checked(PyObject_CallOneArg(predicate.ptr(), tensor.ptr())).ptr() == Py_True;
}

bool is_list(py::handle object) { return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr()); }

std::span<PyObject*> items(py::handle list) {
  return {PySequence_Fast_ITEMS(list.ptr()), static_cast<size_t>(PySequence_Fast_GET_SIZE(list.ptr()))};
}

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
    case kDLFloat4_e2m1fn:
      return with_bits({Float4_e2m1fn_x2});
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

TorchReader::TorchReader()
    : torch_(py::module_::import("torch")),
      tensor_type_(torch_.attr("Tensor")),
      is_neg_(tensor_type_.attr("is_neg")),
      is_conj_(tensor_type_.attr("is_conj")),
      storage_(tensor_type_.attr("untyped_storage")),
      storage_offset_(tensor_type_.attr("storage_offset")),
      storage_bytes_(torch_.attr("UntypedStorage").attr("nbytes")),
      is_grad_enabled_(torch_.attr("is_grad_enabled")),
      forward_ad_(py::module_::import("torch.autograd.forward_ad")) {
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

TorchReader& TorchReader::instance() {
  // It is never destroyed: by then the interpreter would be gone. The GIL guards it.
  static TorchReader* reader = nullptr;
  if (!reader) reader = new TorchReader();
  return *reader;
}

DataType TorchReader::dtype_of(py::handle tensor, size_t position) const {
  const py::object dtype = tensor.attr("dtype");
  const auto found = std::ranges::find_if(dtypes_, [&](const py::object& known) { return known.is(dtype); });
  NVF_REQUIRE(found != dtypes_.end(), "input {}: nvfuser has no data type for {}", position,
              std::string(py::str(dtype)));
  const auto type = static_cast<DataType>(found - dtypes_.begin());
  return type == DataType::Float4_e2m1fn ? DataType::Float4_e2m1fn_x2 : type;
}

py::object TorchReader::zeros_like(py::handle tensor, const Argument& layout) const {
  const Footprint span(layout);
  const py::object flat =
      torch_.attr("zeros")((span.end - span.begin) / dataTypeSize(layout.dtype),
                           py::arg("dtype") = tensor.attr("dtype"), py::arg("device") = tensor.attr("device"));
  return flat.attr("as_strided")(tensor.attr("shape"), tensor.attr("stride")());
}

Argument TorchReader::read_tensor(py::object& tensor, size_t position) const {
  DLTensor view{};
  if (exchange_->dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) {
    const py::error_already_set cause;
    dtype_of(tensor, position);
    NVF_REQUIRE(!tensor.attr("is_nested").cast<bool>(), "input {}: expected a dense tensor, but got a nested one",
                position);
    NVF_REQUIRE(!py::module_::import("torch._subclasses.fake_tensor").attr("is_fake")(tensor).cast<bool>(),
                "input {} has no data, because it is being traced; torch.compile can trace a fusion's execute, but "
                "nvfuser.fuse and other tracers cannot",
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

Arguments TorchReader::read_each(py::handle inputs,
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

Arguments TorchReader::read(py::handle inputs) const {
  return read_each(inputs, [this](py::object& tensor, size_t position) { return read_tensor(tensor, position); });
}

bool TorchReader::autograd_is_watching(py::handle inputs) const {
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

Arguments TorchReader::describe(py::handle inputs, std::vector<Shape>& storage) const {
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

}  // namespace nvfuser::python

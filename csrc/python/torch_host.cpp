#include "python/torch_host.h"

#include <unistd.h>

#include "runtime/program.h"
#include "support/require.h"

namespace nvfuser::python {
namespace {

py::tuple as_tuple(const Shape& numbers) { return {py::cast(numbers)}; }

}  // namespace

TorchHost::TorchHost()
    : reader_(TorchReader::instance()),
      torch_(py::module_::import("torch")),
      empty_strided_(torch_.attr("empty_strided")),
      quick_empty_strided_(
          py::getattr(torch_.attr("_C").attr("_dynamo").attr("guards"), "_empty_strided_cuda", py::none())),
      reinterpret_(torch_.attr("_C").attr("_dynamo").attr("guards").attr("_reinterpret_tensor")),
      increment_version_(torch_.attr("_C").attr("_increment_version")) {}

TorchHost& TorchHost::instance() {
  // It is never destroyed, since by then the interpreter would be gone. The GIL guards it.
  static TorchHost* host = nullptr;
  if (!host) host = new TorchHost();
  return *host;
}

int TorchHost::device_without_tensors(std::optional<int> requested) const {
  const py::object cuda = torch_.attr("cuda");
  const bool has_gpu = cuda.attr("is_available")().cast<bool>();
  const int device = requested.value_or(has_gpu ? 0 : Argument::kCpu);
  NVF_REQUIRE(has_gpu || device == Argument::kCpu, "device is cuda:{}, but torch finds no GPU", device);
  if (device != Argument::kCpu) cuda.attr("init")();
  return device;
}

HostTensor TorchHost::own(py::object tensor, void* data) { return {{tensor.release().ptr(), {this}}, data}; }

py::handle TorchHost::prepared(const TensorLayout& layout) const {
  if (!layout.prepared) {
    py::tuple call =
        py::make_tuple(as_tuple(layout.sizes), as_tuple(layout.strides), reader_.torch_dtype(layout.dtype));
    layout.prepared = {call.release().ptr(), [](void* tuple) { Py_DECREF(static_cast<PyObject*>(tuple)); }};
  }
  return static_cast<PyObject*>(layout.prepared.get());
}

HostTensor TorchHost::allocate(const TensorLayout& layout, int device) {
  const auto call = py::reinterpret_borrow<py::tuple>(prepared(layout));
  py::object tensor;
  DLTensor view{};
  const auto take = [&](py::object made) {
    tensor = std::move(made);
    if (reader_.exchange().dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) throw py::error_already_set();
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

HostTensor TorchHost::view(void* base, const TensorLayout& layout, int64_t offset) {
  const py::object tensor = py::handle(static_cast<PyObject*>(base)).attr("detach")();
  offset += tensor.attr("storage_offset")().cast<int64_t>();
  return own(tensor.attr("as_strided")(as_tuple(layout.sizes), as_tuple(layout.strides), offset));
}

HostTensor TorchHost::take_over(void* spare, const TensorLayout& layout) {
  const auto call = py::reinterpret_borrow<py::tuple>(prepared(layout));
  return own(reinterpret_(py::handle(static_cast<PyObject*>(spare)), call[0], call[1], 0));
}

HostTensor TorchHost::share(void* handle) {
  return own(py::reinterpret_borrow<py::object>(static_cast<PyObject*>(handle)));
}

void TorchHost::release(void* handle) { Py_DECREF(static_cast<PyObject*>(handle)); }

void* TorchHost::current_stream(int device) {
  void* stream = nullptr;
  if (device != Argument::kCpu && reader_.exchange().current_work_stream(kDLCUDA, device, &stream) != 0)
    throw py::error_already_set();
  return stream;
}

// The call goes through no Python function, in which a pending Ctrl-C would be raised first.
void TorchHost::mark_written(void* handle) {
  increment_version_(py::make_tuple(py::handle(static_cast<PyObject*>(handle))));
}

std::vector<HostTensor> TorchHost::call_library(const std::string& name, const std::vector<LibraryOperand>& operands,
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
    const Argument made = reader_.read_tensor(tensor, tensors.size());
    NVF_ENSURE(tensors.size() < results.size() && has_layout(made, results[tensors.size()]));
    tensors.push_back(own(std::move(tensor), made.data));
  }
  NVF_ENSURE(tensors.size() == results.size());
  return tensors;
}

GeneratorState TorchHost::reserve_random_draws(int device, int64_t draws) {
  if (!next_random_state_) next_random_state_ = py::module_::import("nvfuser._random").attr("next_state");
  Arguments state = reader_.read(next_random_state_(device, draws));
  const auto word = [&](size_t i) -> GeneratorWord {
    const Argument& value = state.values[i];
    if (value.is_tensor) return {.tensor = own(std::move(state.owners[i]), value.data)};
    return {.number = std::get<int64_t>(value.scalar)};
  };
  return {word(0), word(1)};
}

void TorchHost::while_unlocked(const std::function<void()>& work) {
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

void TorchHost::show_progress(size_t done, size_t total) {
  py::module_::import("nvfuser._messages").attr("show_progress")(done, total);
}

void TorchHost::show_tuning(size_t done, size_t total) {
  py::module_::import("nvfuser._messages").attr("show_tuning")(done, total);
}

bool TorchHost::is_out_of_memory(const std::exception& error) {
  const auto* raised = dynamic_cast<const py::error_already_set*>(&error);
  return raised && raised->matches(torch_.attr("OutOfMemoryError"));
}

void TorchHost::log(LogLevel level, const std::string& message) {
  const py::object logger = py::module_::import("nvfuser._messages").attr("logger");
  // It may hold a path, which need not be UTF-8.
  logger.attr(level == LogLevel::Warning ? "warning" : "info")("%s",
                                                               checked(PyUnicode_DecodeFSDefault(message.c_str())));
}

}  // namespace nvfuser::python

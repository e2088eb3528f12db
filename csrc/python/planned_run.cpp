#include "python/planned_run.h"

#include <algorithm>

#include "executor/devices.h"
#include "graph/overlap.h"
#include "python/torch_host.h"
#include "support/stats.h"

namespace nvfuser::python {
namespace {

/// A graph's launch costs the host about as much as two kernels'.
constexpr size_t kLeastItemsInGraph = 3;

/// Waiting for the whole device is an error while any stream is being captured. A capture holds the GIL, so no other
/// thread can start to wait during it, but one may be just about to.
bool is_another_thread_synchronizing() {
  PyThreadState* own = PyThreadState_Get();
  PyThreadState* thread = PyInterpreterState_ThreadHead(PyThreadState_GetInterpreter(own));
  for (; thread; thread = PyThreadState_Next(thread)) {
    const auto frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyThreadState_GetFrame(thread)));
    if (thread == own || !frame) continue;
    const py::object name = frame.attr("f_code").attr("co_name");
    if (PyUnicode_CompareWithASCIIString(name.ptr(), "synchronize") == 0) return true;
  }
  return false;
}

}  // namespace

void append_description(const Argument& argument, std::vector<int64_t>& description) {
  if (!argument.is_tensor) {
    const auto bits =
        std::bit_cast<std::array<int64_t, 2>>(kir::encode(argument.scalar, widestType(kindOf(argument.scalar))));
    description.insert(description.end(), {-1 - static_cast<int64_t>(argument.scalar.index()), bits[0], bits[1]});
    return;
  }
  description.insert(description.end(), {std::ssize(argument.sizes), static_cast<int64_t>(argument.dtype),
                                         argument.device, argument.alignment(), argument.is_copy});
  description.insert(description.end(), argument.sizes.begin(), argument.sizes.end());
  description.insert(description.end(), argument.strides.begin(), argument.strides.end());
}

bool PlannedRun::fits(std::span<const Argument> arguments) const {
  thread_local std::vector<int64_t> given;
  given.clear();
  for (const Argument& argument : arguments) append_description(argument, given);
  if (given != description) return false;
  // The kernels were planned for written inputs that no other input overlaps.
  const auto is_written = [&](const auto& pair) { return std::ranges::binary_search(written, pair.first); };
  return written.empty() || std::ranges::none_of(pairs_that_meet(arguments), is_written);
}

bool PlannedRun::launch(std::span<char* const> buffers, Stream stream) const {
  return std::ranges::all_of(items, [&](const Item& item) {
    if (const auto* product = std::get_if<TorchProduct>(&item)) return product->run(buffers, device);
    std::get<BoundLaunch>(item).launch(buffers, stream);
    return true;
  });
}

GraphLauncher PlannedRun::capture(std::span<char* const> buffers, Stream stream) const {
  const bool has_products =
      std::ranges::any_of(items, [](const Item& item) { return std::holds_alternative<TorchProduct>(item); });
  const py::object prepared = py::handle(prepare_capture)(reinterpret_cast<uintptr_t>(stream.handle), has_products);
  if (prepared.is_none()) return nullptr;
  const auto handle = prepared[py::int_(0)].cast<uintptr_t>();
  const py::object context = prepared[py::int_(1)];
  const Stream own{.handle = reinterpret_cast<void*>(handle),
                   .is_capturing = true};  // NOLINT(performance-no-int-to-ptr)
  GraphLauncher graph;
  const auto leave = [&] { context.attr("__exit__")(py::none(), py::none(), py::none()); };
  context.attr("__enter__")();
  try {
    if (!is_another_thread_synchronizing()) {
      const std::shared_ptr<void> guard = on_stream(own.handle, device);
      bool is_whole = false;
      graph = capture_graph(own.handle, [&] { is_whole = launch(buffers, own); });
      if (!is_whole) graph = nullptr;
    }
  } catch (const Error&) {
    graph = nullptr;  // Nothing has run. If the fault was not the capture's, the direct launches will raise it.
  } catch (const std::exception&) {
    leave();
    throw;
  }
  leave();
  return graph;
}

bool PlannedRun::replay_or_launch(std::vector<char*>& buffers, Stream stream) const {
  if (device == Argument::kCpu || stream.is_capturing || items.size() < kLeastItemsInGraph)
    return launch(buffers, stream);
  // A graph holds the cuBLAS workspace that goes with its stream.
  buffers.push_back(static_cast<char*>(stream.handle));
  if (const GraphLauncher* known = graphs.find(buffers)) {
    (*known)(stream.handle);
  } else if (GraphLauncher made = graphs.is_worth_capturing(buffers) ? capture(buffers, stream) : nullptr) {
    ++stats().graph_captures;
    made(stream.handle);
    graphs.insert(buffers, std::move(made));
  } else {
    return launch(buffers, stream);
  }
  ++stats().graph_launches;
  return true;
}

py::object PlannedRun::operator()(py::handle inputs) const {
  TorchHost& host = TorchHost::instance();
  Device& own = device_at(device);
  const auto activation = own.activate();
  const Stream stream = own.current_stream(host);
  if (stream.sm_count != 0) return py::none();  // Its kernels are planned for the whole GPU.
  Arguments arguments;
  std::vector<HostTensor> allocated;
  allocated.reserve(allocations.size());
  // The steps raise any of these errors for themselves, and may get by with less memory.
  try {
    arguments = TorchReader::instance().read(inputs);
    if (!fits(arguments.values)) return py::none();
    for (const TensorLayout& layout : allocations)
      own.on_allocation(allocated.emplace_back(host.allocate(layout, device)).data, layout);
  } catch (const Error&) {
    return py::none();
  } catch (const py::type_error&) {
    return py::none();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return py::none();
  }
  std::vector<char*> buffers;
  buffers.reserve(input_buffers + allocated.size() + 1);
  for (size_t i = 0; i < input_buffers; ++i) buffers.push_back(static_cast<char*>(arguments.values[i].data));
  for (const HostTensor& each : allocated) buffers.push_back(static_cast<char*>(each.data));
  const auto mark_written = [&] {
    for (const size_t input : written) host.mark_written(arguments.values[input].handle);
  };
  try {
    if (!replay_or_launch(buffers, stream)) return py::none();
  } catch (const Error&) {
    mark_written();  // Some of the kernels may have run.
    throw;
  }
  mark_written();

  ++stats().planned_runs;
  for (const Item& item : items) {
    if (const auto* kernel = std::get_if<BoundLaunch>(&item)) stats().kernel_launches += kernel->launches();
  }
  py::tuple made(results.size());
  for (size_t i = 0; const auto& [buffer, layout] : results) {
    const HostTensor result = buffer < input_buffers ? host.take_over(arguments.values[buffer].handle, layout)
                                                     : std::move(allocated[buffer - input_buffers]);
    made[i++] = py::handle(static_cast<PyObject*>(result.handle.get()));
  }
  return made;
}

}  // namespace nvfuser::python

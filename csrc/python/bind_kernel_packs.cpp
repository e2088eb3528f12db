// Kernel packs, and building one where there is no GPU.

#include "driver/kernel_packs.h"
#include "executor/devices.h"
#include "executor/executor.h"
#include "python/bindings.h"
#include "python/torch_host.h"
#include "support/require.h"

namespace nvfuser::python {
namespace {

py::object layout_of(const TensorLayout& layout) { return py::make_tuple(layout.sizes, layout.strides); }

/// Compiles for tensors without data. Each tensor comes with a device and the made-up address of its storage.
///
/// Each result has a slot, the layout and dtype of that unless it is an input, and the layout and offset of its view
/// of the slot, if it is one. The positions of the inputs that would be updated follow, and then the program.
py::tuple rehearse(Executor& executor, py::handle inputs, const std::vector<std::pair<int, uintptr_t>>& places,
                   std::optional<int> requested) {
  const TorchReader& reader = TorchReader::instance();
  std::vector<Shape> storage;
  Arguments arguments = reader.describe(inputs, storage);
  for (size_t i = 0; Argument& argument : arguments.values) {
    if (!argument.is_tensor) continue;
    const auto [device, start] = places.at(i++);
    argument.device = device;
    argument.data =
        reinterpret_cast<void*>(start + reinterpret_cast<uintptr_t>(argument.data));  // NOLINT(*-int-to-ptr)
    argument.has_address = true;
  }
  Device& device = device_at(executor.device_of(arguments.values, requested).value_or(0));
  const auto program = executor.rehearse(arguments.values, device, TorchHost::instance());
  py::list results;
  for (const Program::Operand& result : program->results) {
    py::object made = py::none();
    if (result.slot >= program->argument_count) {
      const TensorLayout& layout = program->layouts[result.slot - program->argument_count];
      made = py::make_tuple(layout_of(layout), reader.torch_dtype(layout.dtype));
    }
    const py::object view =
        result.view ? py::make_tuple(layout_of(*result.view), result.offset) : py::object(py::none());
    results.append(py::make_tuple(result.slot, made, view));
  }
  py::list updated;
  for (const Program::Update& update : program->updates) updated.append(update.slot);
  return py::make_tuple(results, updated, std::const_pointer_cast<Program>(program));
}

}  // namespace

void bind_kernel_packs(py::module_& module) {
  module.def("add_pack", [](std::string origin, std::string differences, std::vector<Target> targets,
                            std::map<std::string, std::string> entries) {
    for (const auto& [name, bytes] : entries) {
      NVF_REQUIRE(!name.ends_with(kKernelExtension) || entry_name(key_in(bytes), kKernelExtension) == name,
                  "its entry {} is damaged", name);
    }
    add_pack({std::move(origin), std::move(differences), std::move(targets), std::move(entries)});
  });
  module.def("used_entries", [] {
    const UsedEntries used = used_entries();
    py::dict entries;
    for (const auto& [name, bytes] : used.pack.entries) entries[py::str(name)] = py::bytes(bytes);
    return py::make_tuple(used.pack.targets, entries, used.dropped);
  });
  module.def("forget_packs", &forget_packs);
  module.def("stand_in_for_gpus", &stand_in_for_gpus);
  module.def("rehearse", &rehearse);
}

}  // namespace nvfuser::python

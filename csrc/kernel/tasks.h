#pragma once

// Independent kernels share a launch as tasks, each with a range of the grid's x. Tasks with the same text share their
// code, and a block finds its own task's parameters in a table that is the kernel's one argument.

#include "kernel/cuda_printer.h"

namespace nvfuser::kir {

/// The kernel's statements, with its grid laid along x. It is absent if the kernel cannot be a task.
std::optional<PrintedKernel> print_task(Kernel kernel);

/// Positions among some tasks, in a list for each text.
struct TaskTable {
  struct Kind {
    std::vector<size_t> tasks;
    int64_t room;
  };

  std::vector<Kind> kinds;

  std::vector<size_t> tasks() const;
};

/// Deals tasks out to as few launches as their shapes and the room for a kernel's arguments allow.
std::vector<TaskTable> fill_tables(std::span<const PrintedKernel> tasks);

PrintedKernel print_bundle(std::span<const PrintedKernel> tasks, const TaskTable& table, const CompileParams& params);

}  // namespace nvfuser::kir

#include "kernel/tasks.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <utility>

#include "support/require.h"
#include "target/thresholds.h"

namespace nvfuser::kir {
namespace {

constexpr Symbol kTaskBlock = "task_block";
/// Every driver takes this much.
constexpr int64_t kMostTableBytes = 4096;
/// It must match `Tasks` in device/tasks.cuh.
constexpr int64_t kTasksAlignment = 16;
using Start = uint32_t;

/// What the tasks of one launch have in common.
auto geometry_of(const PrintedKernel& task) {
  const LaunchShape& launch = task.launch;
  return std::tuple(launch.threads, launch.cluster, launch.launches, launch.ends_unsplit, launch.blocks_per_sm);
}

int64_t alignment_of(const Parameter& parameter) { return parameter.bytes & -parameter.bytes; }

int64_t task_bytes(const PrintedKernel& task) {
  const Parameter& last = task.parameters.back();
  return round_up(last.offset + last.bytes, std::max<int64_t>(alignment_of(task.parameters[0]), sizeof(Start)));
}

int64_t table_bytes(const PrintedKernel& task, int64_t room) {
  return round_up(room * (task_bytes(task) + int64_t{sizeof(Start)}), kTasksAlignment);
}

std::string declared(const PrintedKernel& task) {
  std::string text;
  for (const Parameter& parameter : task.parameters) text += fmt::format("  {};\n", parameter.declaration);
  return text;
}

/// Puts kinds of the same geometry in one table if they fit, and otherwise gives each kind its own.
void fill_alike(std::span<const PrintedKernel> tasks, std::vector<TaskTable::Kind> kinds,
                std::vector<TaskTable>& tables) {
  int64_t bytes = 0;
  for (TaskTable::Kind& kind : kinds) {
    kind.room = kind.tasks.size() == 1 ? 1 : std::max(ceil_pow2(std::ssize(kind.tasks)), fitted::kLeastTableRoom);
    bytes += table_bytes(tasks[kind.tasks[0]], kind.room);
  }
  if (bytes <= kMostTableBytes && std::ssize(kinds) <= fitted::kMostBundledTexts) {
    tables.push_back({std::move(kinds)});
    return;
  }
  for (const TaskTable::Kind& kind : kinds) {
    const int64_t each = task_bytes(tasks[kind.tasks[0]]) + int64_t{sizeof(Start)};
    const int64_t room = std::clamp<int64_t>(kMostTableBytes / each, 1, kind.room);
    const int64_t count = std::ssize(kind.tasks);
    const int64_t launches = ceil_div(count, room);
    for (int64_t i = 0; i < launches; ++i) {
      const auto first = kind.tasks.begin();
      tables.push_back({{{{first + count * i / launches, first + count * (i + 1) / launches}, room}}});
    }
  }
}

}  // namespace

std::optional<PrintedKernel> print_task(Kernel kernel) {
  LaunchShape& launch = kernel.launch;
  if (launch.grid[2] != 1) return std::nullopt;
  // A cluster's blocks stay along the grid's y, where the hardware needs them.
  const int64_t height = launch.cluster == 1 ? std::exchange(launch.grid[1], 1) : 1;
  launch.grid[0] *= height;
  const Index own = Index::symbol(kTaskBlock, {0, std::max<int64_t>(launch.grid[0] - 1, 1)});
  const Index y = own % Number::dynamic(height);
  for (Statement& statement : kernel.body) {
    Let* let = statement.as<Let>();
    if (!let || let->value.kind != Value::Kind::Variable) continue;
    if (let->value.text == "blockIdx.x") {
      let->value = index_value(own / Number::dynamic(height));
    } else if (let->value.text == "blockIdx.y" && launch.cluster == 1) {
      let->value = index_value(y);
    } else if (let->value.text == "blockIdx.z") {
      let->value = index_value(0);
    }
  }
  if (launch.ends_unsplit) {
    const Index number = Index::symbol(kLaunchSymbol, {0, launch.launches - 1});
    const Condition is_spare = Condition::at_least(number, launch.launches - 1) & Condition::at_least(y, 1);
    kernel.body.insert(kernel.body.begin(), {If{is_spare, {{Return{}}}}});
  }
  std::optional<PrintedKernel> task = print_statements(kernel);
  if (!task) return std::nullopt;
  // In this order the members of a struct have no gaps between them.
  std::ranges::stable_sort(task->parameters, std::greater(), alignment_of);
  for (int32_t offset = 0; Parameter& parameter : task->parameters)
    parameter.offset = std::exchange(offset, offset + parameter.bytes);
  if (table_bytes(*task, 1) > kMostTableBytes) return std::nullopt;
  task->text =
      fmt::format("{}\n  void run(const Index {}) const {{\n{}  }}\n", declared(*task), kTaskBlock, task->text);
  return task;
}

std::vector<size_t> TaskTable::tasks() const {
  std::vector<size_t> all;
  for (const Kind& kind : kinds) all.insert(all.end(), kind.tasks.begin(), kind.tasks.end());
  return all;
}

std::vector<TaskTable> fill_tables(std::span<const PrintedKernel> tasks) {
  std::map<decltype(geometry_of(tasks[0])), std::vector<TaskTable::Kind>> by_geometry;
  for (size_t position = 0; position < tasks.size(); ++position) {
    std::vector<TaskTable::Kind>& kinds = by_geometry[geometry_of(tasks[position])];
    auto same = std::ranges::find_if(
        kinds, [&](const TaskTable::Kind& kind) { return tasks[kind.tasks[0]].text == tasks[position].text; });
    if (same == kinds.end()) same = kinds.emplace(same);
    same->tasks.push_back(position);
  }
  std::vector<TaskTable> tables;
  for (auto& [geometry, kinds] : by_geometry) fill_alike(tasks, std::move(kinds), tables);
  return tables;
}

PrintedKernel print_bundle(std::span<const PrintedKernel> tasks, const TaskTable& table, const CompileParams& params) {
  const PrintedKernel& first = tasks[table.kinds[0].tasks[0]];
  PrintedKernel bundle{.name = first.name + "_bundle", .text = "using Index = int;\n\n", .launch = first.launch};
  bundle.launch.grid[0] = 0;
  std::string members;
  for (size_t number = 0; const auto& [positions, room] : table.kinds) {
    const PrintedKernel& model = tasks[positions[0]];
    const int64_t bytes = task_bytes(model);
    bundle.text +=
        fmt::format("struct alignas({1}) Task{0} {{\n{2}}};\nstatic_assert(sizeof(Task{0}) == {3});\n\n", number,
                    std::max<int64_t>(alignment_of(model.parameters[0]), sizeof(Start)), model.text, bytes);
    members += fmt::format("  Tasks<Task{0}, {1}> kind{0};\n", number++, room);
    const int64_t base = std::ssize(bundle.table);
    bundle.table.resize(base + table_bytes(model, room));
    std::vector<Start> starts(room, std::numeric_limits<Start>::max());
    for (int64_t slot = 0; const size_t position : positions) {
      const PrintedKernel& task = tasks[position];
      for (Parameter parameter : task.parameters) {
        parameter.offset += static_cast<int32_t>(base + slot * bytes);
        if (parameter.kind == Parameter::Kind::Workspace) parameter.source += bundle.workspace_bytes;
        if (parameter.kind == Parameter::Kind::Fixed) {
          std::memcpy(&bundle.table[parameter.offset], &parameter.fixed, parameter.bytes);
        } else {
          bundle.parameters.push_back(std::move(parameter));
        }
      }
      starts[slot++] = static_cast<Start>(bundle.launch.grid[0]);
      bundle.launch.grid[0] += task.launch.grid[0];
      bundle.shared_bytes = std::max(bundle.shared_bytes, task.shared_bytes);
      bundle.workspace_bytes += task.workspace_bytes;
    }
    std::memcpy(&bundle.table[base + room * bytes], starts.data(), starts.size() * sizeof(Start));
  }
  NVF_ENSURE(std::ssize(bundle.table) <= kMostTableBytes);
  bundle.text += fmt::format(
      "struct Table {{\n{}}};\nstatic_assert(sizeof(Table) == {});\n\n{}(const __grid_constant__ Table table) {{\n",
      members, bundle.table.size(), print_heading(bundle.name, bundle.launch, params));
  for (size_t number = table.kinds.size(); --number > 0;)
    bundle.text += fmt::format("  if (blockIdx.x >= table.kind{0}.starts[0]) return table.kind{0}.run();\n", number);
  bundle.text += "  table.kind0.run();\n}\n";
  return bundle;
}

}  // namespace nvfuser::kir

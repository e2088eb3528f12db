#include "plan/runs.h"

#include "plan/reduction_group.h"

namespace nvfuser {
namespace {

bool is_dense(const Workload& work, const Node& tensor, const Index& offset) {
  return tensor.alignment == Node::kVectorBytes && dataTypeSize(tensor.dtype) < Node::kVectorBytes &&
         offset == Index::counter(Workload::kRow, work.rows) * Number::dynamic(work.columns) +
                       Index::counter(Workload::kColumn, work.columns);
}

}  // namespace

bool is_run(const Graph& graph, const Workload& work, const Flow& load) {
  return load.kind == FlowKind::Load && load.when.is_true() && is_dense(work, graph[load.node], load.index);
}

bool is_run(const Graph& graph, const Workload& work, const Write& write) {
  return write.address < 0 && !write.combiner && is_dense(work, graph[write.node], write.offset);
}

int64_t bytes_of_runs(const Graph& graph, const Workload& work, const Choices& choices) {
  int64_t bytes = 0;
  const auto add = [&](const auto& access) {
    if (is_run(graph, work, access))
      bytes += buffer_bytes(choices.rows.tile() * choices.columns.tile(), dataTypeSize(graph[access.node].dtype));
  };
  std::ranges::for_each(work.flow.values, add);
  std::ranges::for_each(work.flow.writes, add);
  return bytes;
}

}  // namespace nvfuser

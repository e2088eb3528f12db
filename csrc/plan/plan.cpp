#include "plan/plan.h"

#include <algorithm>
#include <map>

#include "ir/require.h"

namespace nvfuser {
namespace {

constexpr int64_t kWarp = 32;
constexpr int64_t kSmallBlock = 128;
constexpr int64_t kStreamingBlock = 256;
/// What a thread should have in flight, and the most that it may keep between passes.
constexpr int64_t kBytesInFlight = 64;
constexpr int64_t kResidentBytes = 128;
constexpr int64_t kMostSteps = 8;
/// Threads for each SM below which a kernel trades steps for more threads.
constexpr int64_t kBusyThreads = 512;
/// A grid barrier needs every block resident, which caps registers at 64 a thread.
constexpr int64_t kCooperativeThreads = 1024;
/// Neighbouring threads should cover at least a cache line.
constexpr int64_t kLineBytes = 128;

class Planner {
 public:
  Planner(const Graph& graph, const Workload& work, const Target& target, const PlanHints& hints)
      : graph_(graph), work_(work), target_(target), hints_(hints) {
    for (const Flow& value : work.flow.values) {
      if (value.kind == FlowKind::Load) add_stream(value.node, value.index, false);
    }
    for (const Write& write : work.flow.writes) add_stream(write.node, write.offset, true);
    std::map<ValueId, int> passes_using;
    for (const std::vector<ValueId>& pass : work.passes()) {
      for (const ValueId load : work.element_loads(pass)) {
        if (++passes_using[load] == 2) kept_bytes_ += dataTypeSize(work.flow[load].dtype);
      }
    }
  }

  Plan plan() const {
    if (work_.columns == 1) return pointwise();
    return work_.columns_are_inner ? along_rows() : across_rows();
  }

 private:
  /// A tensor that is touched once for each element of the workload.
  struct Stream {
    const Node* node;
    const Index* offset;
    bool is_write;
  };

  void add_stream(NodeId id, const Index& offset, bool is_write) {
    const bool is_full = (work_.rows == 1 || offset.mentions(Workload::kRow)) &&
                         (work_.columns == 1 || offset.mentions(Workload::kColumn));
    if (is_full && 4 * graph_[id].elements() >= std::min(work_.rows * work_.columns, largest_tensor())) {
      streams_.push_back({&graph_[id], &offset, is_write});
    }
  }

  int64_t largest_tensor() const {
    int64_t largest = 0;
    for (const Flow& value : work_.flow.values) {
      if (value.kind == FlowKind::Load) largest = std::max(largest, graph_[value.node].elements());
    }
    for (const Write& write : work_.flow.writes) largest = std::max(largest, graph_[write.node].elements());
    return largest;
  }

  int64_t widest_element() const {
    int64_t widest = streams_.empty() ? 4 : 1;
    for (const Stream& stream : streams_) widest = std::max<int64_t>(widest, dataTypeSize(stream.node->dtype));
    return widest;
  }

  /// The widest vector along `symbol` that at least half the bytes can be moved in.
  int64_t lanes_along(const char* symbol, int64_t extent) const {
    for (int64_t lanes = std::min(Node::kVectorBytes / widest_element(), floor_pow2(extent)); lanes > 1; lanes /= 2) {
      const Index position =
          Index::symbol(symbol, {0, round_up(extent, lanes) - lanes}, lanes) + Index::counter("lane", lanes);
      int64_t balance = 0;
      for (const Stream& stream : streams_) {
        const int64_t bytes = dataTypeSize(stream.node->dtype);
        const Index offset = stream.offset->substitute({{symbol, position}});
        if (!offset.mentions("lane")) continue;
        balance += vector_width(offset, "lane", lanes, stream.node->alignment / bytes) == lanes ? bytes : -bytes;
      }
      if (balance >= 0) return lanes;
    }
    return 1;
  }

  /// Enough to keep `bytes` in flight, unless that leaves the GPU short of threads.
  int64_t steps_for(int64_t lanes, int64_t bytes) const {
    if (hints_.steps) return hints_.steps;
    int64_t read_bytes = 0;
    for (const Stream& stream : streams_) read_bytes += stream.is_write ? 0 : dataTypeSize(stream.node->dtype);
    const int64_t for_memory = bytes / (lanes * std::max(read_bytes, widest_element()));
    const int64_t for_threads = work_.rows * work_.columns / (lanes * kBusyThreads * target_.sm_count);
    // Unrolled code is what takes the time to compile.
    const int64_t for_code = 4096 / (lanes * std::max(work_.flow.size(), 1));
    return floor_pow2(std::clamp<int64_t>(std::min({for_memory, for_threads, for_code}), 1, kMostSteps));
  }

  int64_t block_threads(int64_t wanted) const {
    return std::min(hints_.block_threads ? hints_.block_threads : wanted, target_.threads_per_block);
  }

  int64_t resident_steps(int64_t lanes) const {
    return std::clamp<int64_t>(kResidentBytes / (lanes * kept_bytes_), 1, 2 * kMostSteps);
  }

  Plan pointwise() const {
    const int64_t lanes = lanes_along(Workload::kRow, work_.rows);
    return {.rows = {lanes, block_threads(kSmallBlock), steps_for(lanes, kBytesInFlight / 2)}};
  }

  /// Neighbouring threads share a row.
  Plan along_rows() const {
    const int64_t lanes = lanes_along(Workload::kColumn, work_.columns);
    const int64_t vectors = ceil_div(work_.columns, lanes);
    const int64_t steps = steps_for(lanes, kBytesInFlight);
    const int64_t line = std::min(kWarp, kLineBytes / (lanes * widest_element()));
    const int64_t threads = ceil_pow2(std::max(ceil_div(vectors, steps), std::min(vectors, line)));

    const auto one_tile = [&](int64_t row_threads, int64_t parts) {
      return Plan{.rows = {.threads = std::max<int64_t>(block_threads(kSmallBlock) / row_threads, 1)},
                  .columns = {lanes, row_threads, ceil_div(vectors, row_threads * parts)},
                  .spread = parts > 1 ? Spread::Cluster : Spread::Block,
                  .parts = parts};
    };
    const int64_t large_block = std::min(2 * kStreamingBlock, target_.threads_per_block);
    if (threads <= large_block) return one_tile(threads, 1);
    if (kept_bytes_ > 0) {
      const int64_t needed = ceil_pow2(ceil_div(vectors, resident_steps(lanes)));
      const int64_t parts = std::clamp<int64_t>(needed / large_block, 1, target_.cluster_size);
      if (needed <= parts * target_.threads_per_block) return one_tile(std::max(needed / parts, large_block), parts);
    }
    return streamed({.columns = {lanes, block_threads(kStreamingBlock), steps}});
  }

  /// Neighbouring threads take neighbouring rows.
  Plan across_rows() const {
    const int64_t lanes = lanes_along(Workload::kRow, work_.rows);
    const int64_t vectors = ceil_div(work_.rows, lanes);
    const int64_t steps = std::min(steps_for(lanes, kBytesInFlight), work_.columns);
    const int64_t block = block_threads(kStreamingBlock);
    const int64_t line = std::min({kWarp, kLineBytes / (lanes * widest_element()), ceil_pow2(vectors)});
    const int64_t to_fill_gpu = ceil_div(2 * kBusyThreads * target_.sm_count, vectors);
    const int64_t to_stay_resident = kept_bytes_ > 0 ? ceil_div(work_.columns, resident_steps(lanes)) : 1;
    const int64_t wanted = std::max(std::min(to_fill_gpu, ceil_div(work_.columns, steps)), to_stay_resident);
    const int64_t threads = std::min(ceil_pow2(wanted), block / line);

    Plan plan{.rows = {lanes, block / threads}, .columns = {1, threads, ceil_div(work_.columns, threads)}};
    if (plan.columns.steps <= (kept_bytes_ > 0 ? resident_steps(lanes) : steps)) return plan;
    plan.columns.steps = steps;
    return streamed(plan);
  }

  /// Loops over the tiles of a row, and shares the row among blocks if there are too few rows to fill the GPU.
  Plan streamed(Plan plan) const {
    plan.is_resident = false;
    const int64_t blocks_per_sm =
        std::max<int64_t>(std::min(kCooperativeThreads, target_.threads_per_sm) / plan.threads(), 1);
    const int64_t room = blocks_per_sm * target_.sm_count / ceil_div(work_.rows, plan.rows.tile());
    const int64_t parts = std::min(room, ceil_div(work_.columns, plan.columns.tile()));
    if (parts < 2 || work_.scan) return plan;
    if (parts < 2 * target_.cluster_size) {
      plan.spread = Spread::Cluster;
      plan.parts = floor_pow2(parts);
    } else {
      plan.spread = Spread::Grid;
      plan.parts = parts;
      plan.blocks_per_sm = blocks_per_sm;
    }
    return plan;
  }

  const Graph& graph_;
  const Workload& work_;
  const Target& target_;
  const PlanHints& hints_;
  std::vector<Stream> streams_;
  /// For each element, the bytes that more than one pass reads.
  int64_t kept_bytes_ = 0;
};

std::string describe(const Tiling& tiling) {
  return fmt::format("{} threads x {} steps x {} lanes", tiling.threads, tiling.steps, tiling.lanes);
}

}  // namespace

Plan make_plan(const Graph& graph, const Workload& work, const Target& target, const PlanHints& hints) {
  return Planner(graph, work, target, hints).plan();
}

std::string describe(const Workload& work, const Plan& plan) {
  if (work.columns == 1) return fmt::format("{} elements, in tiles of {}", work.rows, describe(plan.rows));
  const size_t passes = work.passes().size();
  std::string text =
      fmt::format("{} rows of {} elements, in {} {}; a block takes rows by {} and columns by {}; ", work.rows,
                  work.columns, passes, passes == 1 ? "pass" : "passes", describe(plan.rows), describe(plan.columns));
  text += plan.is_resident ? "rows stay in registers" : "rows are streamed";
  if (plan.spread == Spread::Block) return text;
  return text + fmt::format(", each shared by {} blocks of {}", plan.parts,
                            plan.spread == Spread::Cluster ? "a cluster" : "a cooperative grid");
}

}  // namespace nvfuser

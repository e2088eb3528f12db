#include "kernel/bank_conflicts.h"

#include <algorithm>
#include <numeric>

#include "target/target.h"

namespace nvfuser::kir {
namespace {

constexpr int64_t kBanks = 32;
constexpr int64_t kBankBytes = 4;
/// A nest of loops is followed for about this many iterations.
constexpr int64_t kIterations = 256;

class WarpWalker {
 public:
  explicit WarpWalker(const Kernel& kernel) : kernel_(kernel) {}

  std::map<NodeId, ConflictWays> run() && {
    for (first_thread_ = 0; first_thread_ < kernel_.launch.threads; first_thread_ += kWarp) {
      Lanes lanes(std::min(kWarp, kernel_.launch.threads - first_thread_));
      std::iota(lanes.begin(), lanes.end(), 0);
      walk(kernel_.body, lanes, kIterations);
    }
    std::map<NodeId, ConflictWays> found;
    for (const auto& [place, access] : accesses_) {
      if (access.ways > 1) (access.is_write ? found[access.node].writes : found[access.node].reads).insert(access.ways);
    }
    return found;
  }

 private:
  /// These are the active lanes of a warp.
  using Lanes = std::vector<int64_t>;

  struct Access {
    NodeId node;
    bool is_write;
    int64_t ways = 0;
  };

  bool is_watched(BufferId id) const {
    return kernel_.buffers[id].node >= 0 && kernel_.buffers[id].space != Space::Tensor;
  }

  int64_t value_of(const Index& index, int64_t lane) {
    return index.evaluate([&](const Atom& atom) { return symbols_[atom.symbol][lane]; });
  }

  Lanes where(Lanes lanes, const Condition& condition, bool holds) {
    std::erase_if(lanes, [&](int64_t lane) {
      const auto passes = [&](const Bound& bound) {
        return (value_of(bound.index, lane) < bound.limit.value) == bound.is_upper;
      };
      return std::ranges::all_of(condition.bounds(), passes) != holds;
    });
    return lanes;
  }

  void note(BufferId id, const Index& index, int64_t width, bool is_write, const Lanes& lanes) {
    if (!is_watched(id)) return;
    const int64_t size = dataTypeSize(kernel_.buffers[id].dtype);
    const int64_t words = ceil_div(width * size, kBankBytes);
    // Wide accesses are served for half or a quarter of a warp at a time.
    std::map<std::pair<int64_t, int64_t>, std::set<int64_t>> asked;
    for (const int64_t lane : lanes) {
      const int64_t first = value_of(index, lane) * size / kBankBytes;
      for (int64_t word = first; word < first + words; ++word)
        asked[{lane * words / kBanks, word % kBanks}].insert(word);
    }
    Access& access = accesses_.try_emplace(&index, Access{kernel_.buffers[id].node, is_write}).first->second;
    for (const auto& entry : asked) access.ways = std::max(access.ways, std::ssize(entry.second));
  }

  void walk(const Value& value, const Lanes& lanes) {
    if (value.kind == Value::Kind::Load) note(value.buffer, value.index, 1, false, lanes);
    const bool chooses = value.operands.size() == 3 && value.operands[0].kind == Value::Kind::Test;
    for (size_t i = 0; i < value.operands.size(); ++i)
      walk(value.operands[i], chooses ? where(lanes, value.operands[0].condition, i == 1) : lanes);
  }

  void walk(const Block& block, const Lanes& lanes, int64_t iterations) {
    for (const Statement& statement : block) {
      if (const Let* let = statement.as<Let>()) {
        walk(let->value, lanes);
        for (const int64_t lane : let->dtype == DataType::Null ? lanes : Lanes()) {
          symbols_[let->name][lane] =
              let->value.text == "threadIdx.x" ? first_thread_ + lane : value_of(let->value.index, lane);
        }
      } else if (const Store* store = statement.as<Store>()) {
        walk(store->value, lanes);
        note(store->buffer, store->index, 1, true, lanes);
      } else if (const VectorCopy* copy = statement.as<VectorCopy>()) {
        note(copy->tensor, copy->tensor_index, copy->width, copy->is_store, lanes);
      } else if (const If* branch = statement.as<If>()) {
        walk(branch->body, where(lanes, branch->condition, true), iterations);
        walk(branch->otherwise, where(lanes, branch->condition, false), iterations);
      } else if (const Loop* loop = statement.as<Loop>()) {
        const int64_t taken = std::min<int64_t>({loop->end.value, kBanks, std::max<int64_t>(iterations, 2)});
        for (int64_t iteration = 0; iteration < taken; ++iteration) {
          symbols_[loop->counter].fill(iteration);
          walk(loop->body, lanes, iterations / taken);
        }
      }
    }
  }

  const Kernel& kernel_;
  int64_t first_thread_ = 0;
  std::map<Symbol, std::array<int64_t, kWarp>> symbols_;
  /// The key is the place of an access in the kernel.
  std::map<const Index*, Access> accesses_;
};

}  // namespace

std::map<NodeId, ConflictWays> find_bank_conflicts(const Kernel& kernel) { return WarpWalker(kernel).run(); }

}  // namespace nvfuser::kir

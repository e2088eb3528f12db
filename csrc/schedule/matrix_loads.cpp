// Whether the threads of a load_matrix are arranged as `ldmatrix` deals out its elements. If not, it stays a plain
// copy.

#include "schedule/index_search.h"
#include "schedule/kernel_reader.h"

namespace nvfuser {
namespace {

using enum ParallelType;

/// A matrix has this many rows of this many elements.
constexpr int64_t kSide = 8;

class MatrixMatcher {
 public:
  MatrixMatcher(const Schedule& schedule, const Stage& stage, const ScheduledLoop& vector)
      : schedule_(schedule), stage_(stage), element_(vector.position), width_(vector.extent.value) {}

  std::optional<MatrixLoad> match() const {
    const Symbol element = element_.as_symbol();
    const Condition runs = stage_.computes.substitute(as_thread(warp_ * kWarp + lane_, element_));
    if (runs.mentions(lane_.as_symbol()) || runs.mentions(element)) return std::nullopt;
    if (vector_width(stage_.storages[0].offset, element, width_, width_) != width_) return std::nullopt;
    for (const bool transposes : {false, true}) {
      if (!is_dealt(transposes)) continue;
      // Each lane names the row that has its own number. Lanes beyond the last row repeat the first ones.
      const Index thread = Index::counter("thread", schedule_.threads());
      const Index row = thread % (kSide * width_ / 2);
      return MatrixLoad{start_of(thread / kWarp, row / kSide, row % kSide, transposes), transposes};
    }
    return std::nullopt;
  }

 private:
  Substitution as_thread(const Index& thread, const Index& element) const {
    Substitution values = {{element_.as_symbol(), element}};
    for (const ParallelType type : {TIDx, TIDy, TIDz})
      values.emplace_back(format_as(type), digit(thread, schedule_.thread_stride(type), schedule_.extent(type)));
    return values;
  }

  Index offset_at(const Index& warp, const Index& lane, const Index& element) const {
    return stage_.reads.at(0).offset.substitute(as_thread(warp * kWarp + lane, element));
  }

  /// The offset that the owner of a row's first element reads.
  Index start_of(const Index& warp, const Index& matrix, const Index& row, bool transposes) const {
    return transposes ? offset_at(warp, row / 2, matrix * 2 + row % 2) : offset_at(warp, row * 4, matrix * 2);
  }

  /// Lane l has elements 2 (l % 4) and the next of row l / 4 of each matrix, or of that column.
  bool is_dealt(bool transposes) const {
    const Index along = lane_ % 4 * 2 + element_ % 2;
    const Index across = lane_ / 4;
    const Index start = start_of(warp_, element_ / 2, transposes ? along : across, transposes);
    const Index error = offset_at(warp_, lane_, element_) - start - (transposes ? across : along);
    Index loose;
    for (const Term& term : start.terms()) {
      if (Index(term).multiple() % kSide != 0) loose += Index(term);
    }
    loose += start.constant();
    Counters counters;
    for (const Index& index : {error, loose}) {
      index.for_each_symbol([&](const Atom& atom) {
        if (std::ranges::count(counters, atom.symbol, &Counter::symbol) == 0)
          counters.push_back({atom.symbol, atom.range.max + 1});
      });
    }
    return count_points(counters) <= kMostPoints && holds_everywhere(counters, [&](const Evaluator& value_of) {
             return value_of(error) == 0 && value_of(loose) % kSide == 0;
           });
  }

  const Schedule& schedule_;
  const Stage& stage_;
  Index element_;
  int64_t width_;
  Index warp_ = Index::counter("warp", schedule_.threads() / kWarp);
  Index lane_ = Index::counter("lane", kWarp);
};

}  // namespace

void read_matrix_loads(Schedule& schedule, std::span<const StageDraft> drafts, const Target& target) {
  constexpr int kFirstWithLdmatrix = 75;
  if (target.architecture < kFirstWithLdmatrix || schedule.threads() % kWarp != 0) return;
  for (size_t number = 0; Stage& stage : schedule.stages) {
    if (drafts[number++].placed.tensor->copyType() != LoadStoreOpType::LdMatrix) continue;
    const ScheduledLoop* vector = schedule.vector_loop_of(stage.loops);
    if (vector && vector->extent.value <= kSide && stage.reads.contains(0))
      stage.matrices = MatrixMatcher(schedule, stage, *vector).match();
  }
}

}  // namespace nvfuser

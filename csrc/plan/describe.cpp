#include "plan/plan.h"
#include "support/counted.h"

namespace nvfuser {
namespace {

std::string describe(const Tiling& tiling) {
  return fmt::format("{} x {} x {}", counted(tiling.threads, "thread"), counted(tiling.unroll, "step"),
                     counted(tiling.vector_width, "lane"));
}

}  // namespace

std::string describe(const Plan& plan) {
  const Workload& work = plan.work;
  const char* const tables = work.tables.empty() ? "" : "; the pieces of a cat come from a table";
  if (work.columns == 1)
    return fmt::format("{}, in tiles of {}{}", counted(int64_t{work.rows}, "element"), describe(plan.rows), tables);
  std::string text = fmt::format("{} of {} elements, in {}; a block takes rows by {} and columns by {}; ",
                                 counted(int64_t{work.rows}, "row"), work.columns,
                                 counted(work.passes().size(), "pass"), describe(plan.rows), describe(plan.columns));
  const char* const transposes = "operands in another order are transposed in shared memory";
  if (work.family() == Family::Transpose) return text + transposes + tables;
  text += work.is_pointwise    ? "nothing is reduced"
          : plan.is_persistent ? "rows stay in registers"
                               : "rows are streamed";
  if (plan.split != Split::Block) {
    text += fmt::format(
        ", each shared by {} blocks of {}", plan.blocks_per_row,
        plan.split == Split::Cluster ? "a cluster" : fmt::format("the grid, over {} launches", plan.launches()));
  }
  if (plan.transposes) text += fmt::format("; {}", transposes);
  if (plan.moves_runs) text += "; the rows of a block move as one run, through shared memory";
  if (plan.stages > 0) text += fmt::format("; {} tiles wait in shared memory", plan.persistent_tiles + plan.stages);
  if (!work.read_back.empty()) text += "; later passes read back what earlier ones wrote";
  if (plan.peeled_for) text += "; their ends are peeled to align the vectors";
  if (work.has_online_reductions()) text += "; chained reductions are paired online";
  if (work.row_blocks) text += fmt::format("; {} blocks keep partial sums of the columns", work.row_blocks);
  if (plan.most_threads) text += "; the kernel is general, and takes its numbers of threads as arguments";
  if (plan.prefetches) text += ", and prefetch their next rows";
  return text + tables;
}

}  // namespace nvfuser

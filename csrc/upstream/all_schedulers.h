#pragma once

// The built-in schedulers. Each names a kind of kernel that the one planner makes, and its parameters are that
// planner's choices.

#include <memory>

#include "driver/kernel_arguments.h"
#include "ir/castable.h"
#include "ir/fusion.h"
#include "ir/parameters.h"

namespace nvfuser {

enum class SchedulerType : uint8_t {
  None,
  NoOp,
  PointWise,
  Matmul,
  Reduction,
  InnerPersistent,
  InnerOuterPersistent,
  OuterPersistent,
  Transpose,
  ExprEval,
  Resize,
};

/// Returns the name as Python spells it.
const char* format_as(SchedulerType type);

/// A field that is changed is honoured, or else refused by name. One that is left alone stays the planner's to choose.
class HeuristicParams : public Castable<HeuristicParams> {
 public:
  explicit HeuristicParams(SchedulerType type) : scheduler_type(type) {}
  virtual ~HeuristicParams() = default;

  virtual std::unique_ptr<HeuristicParams> clone() const { return std::make_unique<HeuristicParams>(*this); }
  virtual std::string toString() const;
  bool sameAs(const HeuristicParams* other) const;

  SchedulerType scheduler_type;
  /// `bdimx` counts the threads that are neighbours in memory, and `bdimy` the others.
  LaunchParams lparams;
  CompileParams cparams;
  /// These are the parameters as the planner gave them, or null if it did not.
  std::shared_ptr<const HeuristicParams> proposed;
};

/// Its `lparams.bdimx` and `lparams.bdimy` may be changed too.
class PointwiseParams final : public HeuristicParams {
 public:
  explicit PointwiseParams(SchedulerType type = SchedulerType::PointWise) : HeuristicParams(type) {}

  std::unique_ptr<HeuristicParams> clone() const override { return std::make_unique<PointwiseParams>(*this); }
  std::string toString() const override;

  /// This many axes of the output, outermost in memory first, are rows and the rest columns. With 0 it is one run.
  int64_t break_point = 0;
  /// A block's threads take several rows.
  bool split_block = false;
  /// The grid's y continues in its z.
  bool split_grid_y_dim = false;
  /// The grid's x counts rows and its y columns.
  bool flip_grid_binding = false;
  int64_t vectorization_factor = 1;
  /// How many vectors a thread takes from a row, and from how many rows.
  int64_t unroll_factor_inner = 1;
  int64_t unroll_factor_outer = 1;
};

/// A row is what one result is reduced from. In parameters that the planner did not give, 0 leaves a choice to it.
class ReductionParams final : public HeuristicParams {
 public:
  explicit ReductionParams(SchedulerType type = SchedulerType::Reduction) : HeuristicParams(type) {}

  std::unique_ptr<HeuristicParams> clone() const override { return std::make_unique<ReductionParams>(*this); }
  std::string toString() const override;

  int64_t vectorization_factor = 0;
  /// How many loads from a row a thread has in flight.
  int64_t unroll_factor = 0;
  int64_t threads_per_row = 0;
  int64_t threads_per_block = 0;
  /// How many blocks of a cluster share a row.
  int64_t cluster_size = 0;
  /// A row is loaded once and stays in registers. Otherwise it is streamed.
  bool is_resident = true;

  // These describe the same choices in upstream's terms.
#define NVF_FIELD(Type, name, initial) Type name = initial;
#include "upstream/reduction_fields.def"
#undef NVF_FIELD
};

/// These plan for the GPU that the inputs are on, or without one for an H100.
class SchedulerEntry {
 public:
  /// If the scheduler cannot take the fusion, the string says why.
  static std::pair<bool, std::string> canSchedule(const Fusion* fusion, SchedulerType type,
                                                  const KernelArgumentHolder& inputs);
  static std::vector<SchedulerType> findCompatibleSchedulers(const Fusion* fusion, const KernelArgumentHolder& inputs);
  static std::unique_ptr<HeuristicParams> computeHeuristics(const Fusion* fusion, SchedulerType type,
                                                            const KernelArgumentHolder& inputs);
  /// From now on a KernelExecutor runs `fusion`, and any copy of it, by these parameters as they are now.
  static void schedule(Fusion* fusion, const HeuristicParams* params);
  /// Does what the last two do, in one call.
  static std::unique_ptr<HeuristicParams> scheduleWith(Fusion* fusion, SchedulerType type,
                                                       const KernelArgumentHolder& inputs);
};

}  // namespace nvfuser

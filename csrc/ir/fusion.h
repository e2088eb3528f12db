#pragma once

#include <iosfwd>
#include <unordered_map>
#include <unordered_set>

#include "ir/container.h"
#include "ir/disjoint_sets.h"
#include "ir/managed_data.h"
#include "ir/nodes.h"
#include "ir/parameters.h"
#include "ir/segmented_fusion.h"
#include "ir/tensor_view.h"

namespace nvfuser {

class KernelArgumentHolder;

/// Where an output's memory comes from.
enum class AllocationType : int {  // NOLINT(performance-enum-size): the interface names the type
  New,
  /// It is written over an input.
  ReuseBuffer,
  /// It is a view or the result of a library call.
  Evaluate,
};

struct AliasInfo {
  AllocationType type = AllocationType::New;
  Val* aliased_io = nullptr;
  /// A run writes it, but does not return it.
  bool hide_output = false;
};

/// One graph in SSA form. It owns all its nodes; a copy clones them.
class Fusion : public IrContainer, public ManagedData {
 public:
  Fusion();
  Fusion(const Fusion& other);
  Fusion(Fusion&& other) noexcept;
  Fusion& operator=(const Fusion& other);
  Fusion& operator=(Fusion&& other) noexcept;
  ~Fusion();

  /// Replaces all that `to` held, unless it is `from`.
  static IrCloner copy(const Fusion* from, Fusion* to);
  void swap(Fusion& other) noexcept;
  void clear() noexcept;

  // ---- inputs and outputs

  void addInput(Val* input);
  /// A hidden output is returned from now on, in this position.
  void addOutput(Val* output);
  /// A hidden output stays hidden.
  void addOutputInternal(Val* output);
  void removeInput(Val* input);
  /// Both act on each place that it has among the outputs, and on its alias.
  void removeOutput(Val* output);
  void replaceOutput(Val* output, Val* replacement);
  const std::vector<Val*>& inputs() const { return state_.inputs; }
  /// The hidden outputs are included.
  const std::vector<Val*>& outputs() const { return state_.outputs; }

  /// Removes its definition and its uses too. Refuses an input, an output, and an axis or extent of a tensor.
  void removeVal(Val* val);

  // ---- aliases

  struct Update {
    Val* value;
    TensorView* input;
  };
  /// Writes `value` over an input, after every read of it. As an output too, `value` is that input.
  void addUpdate(Val* value, TensorView* input);
  const std::vector<Update>& updates() const { return state_.updates; }
  /// ReuseBuffer adds an update, and makes a hidden output of a value that is no output yet.
  /// Evaluate is for an output that views `input`, or that a library call makes; then `input` may be null.
  /// Arguments for which it would have to be copied are refused.
  void aliasOutputToInput(Val* output, Val* input, AllocationType type);
  AliasInfo getOutputAlias(const Val* output) const;

  // ---- queries; what the outputs and updates need is live

  /// The live expressions, producers first.
  std::vector<Expr*> exprs() const;
  /// The tensor inputs, then the live tensors, producers first.
  std::vector<TensorView*> allTvs() const;
  /// The inputs, then the live tensors that are made from no tensor.
  std::vector<Val*> inputsAndCreated() const;
  /// The outputs that feed no other output.
  std::vector<Val*> getTerminatingOutputs() const;
  /// The values with no definition that `val` is computed from, constants included.
  std::vector<Val*> inputsOf(Val* val) const;
  /// The live inputs, then every result of a live expression.
  std::vector<Val*> usedMathVals() const;
  /// Those of usedMathVals() that no live expression reads.
  std::vector<Val*> terminatingMathVals() const;
  /// Its live uses; Val::uses() has the others too.
  std::unordered_set<Expr*> unordered_uses(const Val* val) const;
  Expr* definition(const Val* val) const;
  /// Refuses a live value that is neither an input, nor a constant, nor computed.
  void validateInputs() const;
  bool isStochastic() const;
  /// Whether it only forwards inputs, or all its outputs are known to be empty.
  bool isNoOp() const;
  /// Whether a live axis may or may not turn out to be a broadcast.
  bool hasDynamicTransform() const;

  /// Draws from the default generator are numbered as they are defined, whether or not they are used.
  int64_t nextRandomDraw() { return state_.draws++; }
  int64_t randomDraws() const { return state_.draws; }

  // ---- exact mappings

  /// Declares, for IdModel, that two axes are the same loop.
  void registerExactMapping(IterDomain* id0, IterDomain* id1);
  bool hasRegisteredExactMappings() const { return !state_.exact_mappings.empty(); }
  DisjointSets<IterDomain*> registeredExactMappings() const;
  void resetExactMappings() { state_.exact_mappings.clear(); }

  // ---- printing, to std::cout unless a stream is given

  std::string toString() const { return mathToString(true); }
  std::string mathToString(bool from_outputs_only) const;
  std::string transformsToString() const;
  std::ostream& print(std::ostream& os, bool include_tensor_transforms = true) const;
  void print() const;
  void printMath(bool from_outputs_only = true) const;
  void printTransforms() const;

  // ---- members that need the compiler, which are defined in upstream/

  /// Prints, for example inputs, the kernel of the fusion's own schedule if it has one, or else those that are planned.
  void printKernel(const CompileParams& compile_params = {}) const;
  std::unique_ptr<SegmentedFusion> segment(const KernelArgumentHolder& args) const;
  /// For each tensor in shared memory that has bank conflicts, the conflict ways of its reads and of its writes.
  std::unordered_map<TensorView*, std::pair<std::vector<int64_t>, std::vector<int64_t>>> bankConflictInfo(
      const CompileParams& compile_params = {}) const;

  /// Unless it is -1, a kernel that takes another amount is refused.
  int64_t expectedDynamicSmemBytes() const { return state_.expected_smem_bytes; }
  void setExpectedDynamicSmemBytes(int64_t bytes);

 private:
  /// The outputs, then the values of the updates.
  std::vector<Val*> results() const;
  void requireOutput(std::string_view op, const Val* val) const;

  struct State {
    std::vector<Val*> inputs;
    std::vector<Val*> outputs;
    std::vector<Update> updates;
    /// The values of updates that are among the outputs, but are not returned.
    std::vector<Val*> hidden;
    /// Outputs of type Evaluate, each with its input.
    std::vector<std::pair<Val*, Val*>> evaluated;
    std::vector<std::pair<IterDomain*, IterDomain*>> exact_mappings;
    int64_t draws = 0;
    int64_t expected_smem_bytes = -1;
  };
  State state_;
};

inline void swap(Fusion& a, Fusion& b) noexcept { a.swap(b); }

/// The expressions that compute `to`, producers first, looking no further back than `from`.
std::vector<Expr*> exprsBetween(const std::vector<Val*>& from, const std::vector<Val*>& to);

}  // namespace nvfuser

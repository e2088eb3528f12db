#include "upstream/segmentation.h"

#include <algorithm>

#include "compiler/pipeline.h"
#include "driver/described_arguments.h"

namespace nvfuser {
namespace {

/// The values that one step makes available, each with the number of that step.
class Cuts {
 public:
  Cuts(const Fusion& fusion, const std::vector<std::vector<int64_t>>& stored_names,
       const std::function<bool(const TensorView&)>& may_cut_at)
      : ready_(fusion.inputs()) {
    // Taking a size is the host's work, and must not pull the measured tensor's math into a group.
    for (const Expr* expr : fusion.exprs()) {
      if (expr->kind() == OpKind::Size) ready_.push_back(expr->output(0));
    }
    std::unordered_map<int64_t, Val*> computed;
    for (TensorView* tensor : fusion.allTvs()) {
      if (tensor->definition() && may_cut_at(*tensor)) computed.emplace(tensor->name(), tensor);
    }
    for (const std::vector<int64_t>& names : stored_names) {
      // A step that stores no value of the fusion, such as partial sums, joins the one that reads it.
      const size_t step = steps_.size();
      for (const int64_t name : names) {
        if (const auto stored = computed.extract(name)) add(stored.mapped(), step);
      }
    }
    for (Val* output : fusion.outputs()) add_result(output);
    for (const Fusion::Update& update : fusion.updates()) add_result(update.value);
  }

  std::vector<SegmentedGroup> groups() const {
    std::vector<std::vector<Expr*>> exprs;
    std::vector<std::vector<Val*>> inputs;
    std::unordered_set<const Val*> needed = results_;
    std::vector<Val*> available = ready_;
    for (const std::vector<Val*>& stored : steps_) {
      exprs.push_back(exprsBetween(available, stored));
      inputs.push_back(read_by(exprs.back(), available));
      needed.insert(inputs.back().begin(), inputs.back().end());
      available.insert(available.end(), stored.begin(), stored.end());
    }
    std::vector<SegmentedGroup> made;
    for (size_t step = 0; std::vector<Val*> outputs : steps_) {
      std::erase_if(outputs, [&](const Val* val) { return !needed.contains(val); });
      if (!outputs.empty()) made.emplace_back(std::ssize(made), inputs[step], outputs, exprs[step]);
      ++step;
    }
    return made;
  }

 private:
  static std::vector<Val*> read_by(const std::vector<Expr*>& exprs, std::vector<Val*> vals) {
    std::unordered_set<const Val*> read;
    for (const Expr* expr : exprs) read.insert(expr->inputs().begin(), expr->inputs().end());
    std::erase_if(vals, [&](const Val* val) { return !read.contains(val); });
    return vals;
  }

  void add(Val* val, size_t step) {
    if (step == steps_.size()) steps_.emplace_back();
    steps_[step].push_back(val);
    step_of_.emplace(val, step);
  }

  /// A result that no step stores under its own name is a view, a copy or a duplicate of what one does. It goes with
  /// the last step that it reads, or else with the last of all.
  void add_result(Val* result) {
    results_.insert(result);
    if (step_of_.contains(result)) return;
    const std::vector<Expr*> exprs = exprsBetween(ready_, {result});
    if (exprs.empty()) return;
    std::optional<size_t> last;
    for (const Expr* expr : exprs) {
      for (const Val* input : expr->inputs()) {
        if (step_of_.contains(input)) last = std::max(last.value_or(0), step_of_.at(input));
      }
    }
    add(result, last.value_or(std::max<size_t>(steps_.size(), 1) - 1));
  }

  /// These values are ready before the first step.
  std::vector<Val*> ready_;
  std::vector<std::vector<Val*>> steps_;
  std::unordered_map<const Val*, size_t> step_of_;
  std::unordered_set<const Val*> results_;
};

}  // namespace

std::vector<SegmentedGroup> segment_groups(const Fusion& fusion, std::span<const Argument> arguments,
                                           const Options& options,
                                           const std::function<bool(const TensorView&)>& may_cut_at) {
  check_arguments(fusion, arguments);
  return Cuts(fusion, stored_by_step(fusion, arguments, options), may_cut_at).groups();
}

std::unique_ptr<SegmentedFusion> Fusion::segment(const KernelArgumentHolder& args) const {
  auto complete = std::make_shared<Fusion>(*this);
  const auto anywhere = [](const TensorView& /*tensor*/) { return true; };
  return std::make_unique<SegmentedFusion>(
      complete, segment_groups(*complete, DescribedArguments(args).values(), Options::from_environment(), anywhere));
}

}  // namespace nvfuser

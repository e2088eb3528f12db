#pragma once

// Executors compute no gradients. This makes sure that a backward pass which would need them raises an error.

#include <torch/csrc/autograd/functions/basic_ops.h>

#include <algorithm>
#include <unordered_map>

#include "aten/results.h"
#include "upstream/host_executor.h"

namespace nvfuser::detail {

/// Stands around one call whose arguments autograd is watching.
class GradientGuard {
 public:
  /// Whether an argument requires grad while gradients are recorded. Refuses one with a forward-mode tangent.
  static bool isNeededFor(const KernelArgumentHolder& arguments, const char* role) {
    bool requires_grad = false;
    for (size_t position = 0; position < arguments.size(); ++position) {
      const auto* impl = static_cast<const c10::TensorImpl*>(arguments[position].handle());
      if (!impl || !impl->autograd_meta()) continue;
      const at::Tensor tensor = tensorOf(arguments[position]);
      if (tensor._fw_grad(0).defined())
        throw Error(c10::str(role, " ", position, " has a forward-mode tangent, which an executor cannot carry"));
      requires_grad = requires_grad || tensor.requires_grad();
    }
    return requires_grad && c10::GradMode::is_enabled();
  }

  /// Refuses, before anything has been written, a write that autograd could not be told of.
  GradientGuard(const GradientSources& sources, const KernelArgumentHolder& inputs, const KernelArgumentHolder& outputs)
      : sources_(sources), inputs_(inputs) {
    // They are taken now, since after a write to its base autograd may refuse to tell the history of a view.
    for (const KernelArgument& input : inputs) {
      const at::Tensor tensor = tensorOf(input);
      edges_.push_back(tensor.defined() ? torch::autograd::impl::gradient_edge(tensor) : Edge());
    }
    for (const GradientSources::Write& write : sources.writes) addWrite(inputs, "input", write.input, write.sources);
    for (size_t position = 0; position < std::min(outputs.size(), sources.outputs.size()); ++position) {
      if (!holds(inputs, outputs[position].handle())) addWrite(outputs, "output", position, sources.outputs[position]);
    }
  }

  /// Gives what the call has made or written a history that leads to its sources, and raises.
  void addHistories(OutputTensors& results, bool were_given) const {
    std::unordered_map<const void*, at::Tensor> replaced;
    for (size_t position = 0; position < results.size() && !were_given; ++position) {
      const void* handle = results[position].unsafeGetTensorImpl();
      const Positions from = requiringGrad(sources_.outputs[position]);
      if (from.empty() || holds(inputs_, handle)) continue;
      at::Tensor& tracked = replaced[handle];
      if (!tracked.defined()) {
        // A view would take its base's history again as soon as their memory was written.
        tracked = results[position].detach();
        torch::autograd::impl::set_gradient_edge(tracked, raisingEdge(tracked, from));
      }
      results[position] = tracked;
    }
    for (const auto& [target, from] : writes_) torch::autograd::impl::rebase_history(target, raisingEdge(target, from));
  }

 private:
  using Edge = torch::autograd::Edge;
  using Positions = GradientSources::Positions;

  static constexpr const char* kRemedy =
      "To train, call it from a torch::autograd::Function that has a backward; if no gradient is wanted, call it under "
      "torch::NoGradGuard";

  static at::Tensor tensorOf(const KernelArgument& argument) {
    return argument.handle() ? AtenHost::tensorOf(argument.handle()) : at::Tensor();
  }

  static bool holds(const KernelArgumentHolder& arguments, const void* handle) {
    return std::any_of(arguments.begin(), arguments.end(),
                       [&](const KernelArgument& argument) { return argument.handle() == handle; });
  }

  /// Torch's nodes were shared pointers until they became intrusive ones.
  template <class Pointer = decltype(Edge::function), class... Arguments>
  static Pointer makeErrorNode(Arguments&&... arguments) {
    using Node = std::conditional_t<true, torch::autograd::Error, Pointer>;  // so that only one branch is compiled
    if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
      return Pointer(new Node(std::forward<Arguments>(arguments)...), [](auto* node) { deleteNode(node); });
    } else {
      return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
    }
  }

  /// As for any op in place, the first edge of its node leads to the tensor's own earlier history.
  Edge raisingEdge(const at::Tensor& tensor, const Positions& from) const {
    std::vector<Edge> next{torch::autograd::impl::gradient_edge(tensor)};
    for (const size_t position : from) next.push_back(edges_[position]);
    auto node = makeErrorNode(
        c10::str("this gradient passes through a fusion's executor, which has no backward pass. ", kRemedy),
        std::move(next));
    const uint32_t input = node->add_input_metadata(tensor);
    return {std::move(node), input};
  }

  /// It passes over inputs that are absent or of the wrong kind, since the executor refuses those.
  Positions requiringGrad(const Positions& positions) const {
    Positions found;
    for (const size_t position : positions) {
      if (position < edges_.size() && edges_[position].is_valid()) found.push_back(position);
    }
    return found;
  }

  void addWrite(const KernelArgumentHolder& arguments, const char* role, size_t position, const Positions& sources) {
    const at::Tensor target = position < arguments.size() ? tensorOf(arguments[position]) : at::Tensor();
    Positions from = requiringGrad(sources);
    if (!target.defined() || (from.empty() && !target.requires_grad())) return;
    const auto refuse = [&](const char* kind) {
      throw Error(
          c10::str(role, " ", position, " is ", kind, ", and is written from an input that requires grad. ", kRemedy));
    };
    const at::TensorBase& base = target.is_view() ? target._base() : target;
    if (base.is_leaf() && base.requires_grad()) {
      // An optimiser may write a parameter, but a leaf cannot be given a history that leads to another.
      const auto is_other = [&](size_t source) { return inputs_[source].handle() != arguments[position].handle(); };
      if (std::any_of(from.begin(), from.end(), is_other)) refuse("a leaf that requires grad");
      return;
    }
    if (target.is_inference()) refuse("an inference tensor");
    // Torch refuses some views, such as the results of `split`.
    if (target.is_view()) torch::autograd::handle_view_on_rebase(torch::autograd::impl::get_view_autograd_meta(target));
    writes_.emplace_back(target, std::move(from));
  }

  const GradientSources& sources_;
  const KernelArgumentHolder& inputs_;
  /// For each input, where its gradient would go. It is invalid if there is none.
  std::vector<Edge> edges_;
  /// Each tensor that is written and needs a history, with its sources.
  std::vector<std::pair<at::Tensor, Positions>> writes_;
};

/// Runs as HostExecutor::run does, and tells autograd.
inline OutputTensors runGuarded(const HostExecutor& executor, const KernelArgumentHolder& inputs,
                                const KernelArgumentHolder& outputs, const LaunchParams& constraints,
                                const CompileParams& compile_params, std::optional<int> device) {
  const auto run = [&] { return OutputTensors(executor.run(inputs, outputs, constraints, compile_params, device)); };
  const bool watches_inputs = GradientGuard::isNeededFor(inputs, "input");
  if (!GradientGuard::isNeededFor(outputs, "output") && !watches_inputs) return run();
  const GradientGuard guard(executor.gradientSources(), inputs, outputs);
  OutputTensors results = run();
  guard.addHistories(results, !outputs.empty());
  return results;
}

}  // namespace nvfuser::detail

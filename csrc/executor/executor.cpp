#include "executor/executor.h"

#include <algorithm>

#include "compiler/compile.h"
#include "compiler/history.h"
#include "graph/overlap.h"
#include "graph/size_operands.h"
#include "support/require.h"

namespace nvfuser {
namespace {

std::string device_name(int device) { return device == Argument::kCpu ? "cpu" : fmt::format("cuda:{}", device); }

std::vector<Argument> with_generator(std::span<const Argument> arguments, const GeneratorState& state, int device) {
  std::vector<Argument> all(arguments.begin(), arguments.end());
  for (const GeneratorWord* word : {&state.seed, &state.offset}) {
    all.push_back(word->tensor.handle ? Argument{.is_tensor = true,
                                                 .dtype = DataType::Int,
                                                 .data = word->tensor.data,
                                                 .device = device,
                                                 .has_address = true,
                                                 .handle = word->tensor.handle.get()}
                                      : Argument{.scalar = word->number});
  }
  return all;
}

void check_evaluated_outputs(const Fusion& fusion, const Program& program) {
  for (size_t position = 0; const Val* output : fusion.outputs()) {
    const AliasInfo alias = fusion.getOutputAlias(output);
    if (alias.hide_output) continue;
    const Program::Slot slot = program.results[position++].slot;
    if (alias.type != AllocationType::Evaluate || slot < program.argument_count) continue;
    const auto makes_it = [&](const Program::LibraryCall& call) { return std::ranges::count(call.slots, slot) != 0; };
    NVF_REQUIRE(product(program.layouts[slot - program.argument_count].sizes) == 0 ||
                    std::ranges::any_of(program.calls, makes_it),
                "output {} is of type Evaluate, but {} needs a kernel here: strides cannot express it, it has a layout "
                "of its own, "
                "what it views is written in place or is another output, or the fusion is scheduled by hand",
                position - 1, output->toString());
  }
}

}  // namespace

Executor::Executor(Fusion fusion, const Options& options)
    : fusion_(std::move(fusion)),
      options_(options),
      decides_shapes_(decides_shapes(fusion_)),
      history_(std::make_shared<History>(fusion_)) {
  for (const Val* input : fusion_.inputs()) {
    if (std::ranges::count(fusion_.updates(), input, &Fusion::Update::input) != 0)
      written_.push_back(is_cpu_scalar_.size());
    is_cpu_scalar_.push_back(input->isA<TensorView>() && input->as<TensorView>()->isCpuScalar());
  }
  scatters_ = std::ranges::count(fusion_.exprs(), OpKind::Scatter, &Expr::kind) != 0;
}

void Executor::forget_lengths() { history_->forget_lengths(); }

std::optional<int> Executor::device_of(std::span<const Argument> arguments, std::optional<int> requested) const {
  if (arguments.size() != is_cpu_scalar_.size()) check_arguments(fusion_, arguments);
  std::optional<size_t> first;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].is_tensor || is_cpu_scalar_[i]) continue;
    const int device = arguments[i].device;
    if (!first) first = i;
    NVF_REQUIRE(
        device == arguments[*first].device, "input {} is on {}, but input {} is on {}{}", i, device_name(device),
        *first, device_name(arguments[*first].device),
        arguments[i].sizes.empty() || arguments[*first].sizes.empty() ? "; declare a CPU scalar with is_cpu=True" : "");
    NVF_REQUIRE(device == requested.value_or(device), "input {} is on {}, but device is {}", i, device_name(device),
                device_name(*requested));
  }
  return first ? std::optional(arguments[*first].device) : std::nullopt;
}

Executor::Signature Executor::signature_of(std::span<const Argument> arguments, int device) const {
  Signature signature;
  signature.reserve(3 + 12 * arguments.size());
  signature.push_back(device);
  for (size_t i = 0; const Argument& argument : arguments) {
    if (argument.is_tensor) {
      signature.insert(signature.end(), {std::ssize(argument.sizes), static_cast<int64_t>(argument.dtype),
                                         argument.device, argument.alignment()});
      signature.insert(signature.end(), argument.sizes.begin(), argument.sizes.end());
      signature.insert(signature.end(), argument.strides.begin(), argument.strides.end());
    } else {
      signature.push_back(-1 - static_cast<int64_t>(argument.scalar.index()));
      if (i < fusion_.inputs().size()) check_range(i, argument.scalar, fusion_.inputs()[i]->dtype());
      if (i < decides_shapes_.size() && decides_shapes_[i]) {
        const auto bits =
            std::bit_cast<std::array<int64_t, 2>>(kir::encode(argument.scalar, widestType(kindOf(argument.scalar))));
        signature.insert(signature.end(), bits.begin(), bits.end());
      }
    }
    ++i;
  }
  if (written_.empty()) return signature;
  for (const size_t target : written_) signature.push_back(arguments[target].is_copy);
  for (const auto& [target, other] : pairs_that_meet(arguments)) {
    if (!std::ranges::binary_search(written_, target)) continue;
    const int64_t distance =
        reinterpret_cast<int64_t>(arguments[other].data) - reinterpret_cast<int64_t>(arguments[target].data);
    signature.insert(signature.end(), {static_cast<int64_t>(target), static_cast<int64_t>(other), distance});
  }
  return signature;
}

Executor::Signature Executor::signature_on(std::span<const Argument> arguments, const Device& device, Stream stream,
                                           Host& host) const {
  Signature signature = signature_of(arguments, device.index());
  signature.insert(signature.end(), {stream.sm_count, stream.cluster_size, scatters_ && host.is_deterministic()});
  return signature;
}

std::vector<HostTensor> Executor::execute(std::span<const Argument> arguments, Device& device, Host& host,
                                          const Program::Observer& observer) {
  const auto activation = device.activate();
  if (arguments.size() != is_cpu_scalar_.size()) check_arguments(fusion_, arguments);
  const Stream stream = device.current_stream(host);
  if (fusion_.randomDraws() == 0)
    return found_or_compiled(arguments, device, stream, host)->run(arguments, device, stream, host, observer);
  // A call that is refused leaves the generator alone, so the program comes first. Any two numbers find the same one.
  auto program = programs_.find(signature_on(with_generator(arguments, {}, device.index()), device, stream, host));
  if (!program) program = prepare(arguments, device, host);
  const GeneratorState state = host.reserve_random_draws(device.index(), fusion_.randomDraws());
  const std::vector<Argument> all = with_generator(arguments, state, device.index());
  if (state.seed.tensor.handle) program = found_or_compiled(all, device, stream, host);
  return program->run(all, device, stream, host, observer);
}

std::shared_ptr<const Program> Executor::prepare(std::span<const Argument> arguments, Device& device, Host& host) {
  const auto activation = device.activate();
  if (arguments.size() != is_cpu_scalar_.size()) check_arguments(fusion_, arguments);
  const Stream stream = device.current_stream(host);
  if (fusion_.randomDraws() == 0) return found_or_compiled(arguments, device, stream, host);
  const GeneratorState state = host.reserve_random_draws(device.index(), 0);
  return found_or_compiled(with_generator(arguments, state, device.index()), device, stream, host);
}

std::shared_ptr<const Program> Executor::rehearse(std::span<const Argument> arguments, Device& device, Host& host) {
  check_arguments(fusion_, arguments);
  std::vector<std::vector<Argument>> variants = {{arguments.begin(), arguments.end()}};
  if (fusion_.randomDraws() > 0) {
    variants = {with_generator(arguments, {}, device.index()), variants[0]};
    const Argument word{.is_tensor = true, .dtype = DataType::Int, .device = device.index()};
    variants[1].insert(variants[1].end(), {word, word});
  }
  Signature signature = signature_on(variants[0], device, {}, host);
  if (auto known = programs_.find(signature)) return known;
  std::shared_ptr<Program> first;
  for (const std::vector<Argument>& variant : variants) {
    for (const bool is_general : {false, true}) {
      if (is_general && options_.has_fixed_sizes) continue;
      Options options = options_;
      options.history = history_.get();
      options.has_fixed_sizes = !is_general;
      options.prefers_general = is_general;
      Program made = compile(fusion_, variant, options, device, {}, host);
      made.origins.reset();
      if (!first) first = std::make_shared<Program>(std::move(made));
    }
  }
  return programs_.insert(std::move(signature), std::move(first));
}

std::shared_ptr<const Program> Executor::program_for(std::span<const Argument> arguments, Device& device, Host& host) {
  check_arguments(fusion_, arguments);
  const auto activation = device.activate();
  const Stream stream = device.current_stream(host);
  if (fusion_.randomDraws() == 0) return programs_.peek(signature_on(arguments, device, stream, host));
  const GeneratorState state = host.reserve_random_draws(device.index(), 0);
  return programs_.peek(signature_on(with_generator(arguments, state, device.index()), device, stream, host));
}

std::shared_ptr<const Program> Executor::found_or_compiled(std::span<const Argument> arguments, Device& device,
                                                           Stream stream, Host& host) {
  Signature signature = signature_on(arguments, device, stream, host);
  std::shared_ptr<const Program> program = programs_.find(signature);
  if (!program) {
    Options options = options_;
    options.history = history_.get();
    options.is_deterministic |= signature.back() != 0;  // another thread may have changed the mode since
    auto compiled = std::make_shared<Program>(compile(fusion_, arguments, options, device, stream, host));
    compiled->origins.reset();  // every signature would hold a graph
    check_evaluated_outputs(fusion_, *compiled);
    program = programs_.insert(std::move(signature), std::move(compiled));
  }
  return program;
}

}  // namespace nvfuser

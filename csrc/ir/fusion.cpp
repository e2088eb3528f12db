#include "ir/fusion.h"

#include <algorithm>

#include "ir/size_limits.h"
#include "support/require.h"

namespace nvfuser {
namespace {

using Evaluated = std::pair<Val*, Val*>;

void require_writable(std::string_view op, const Val* value, const TensorView* input) {
  NVF_REQUIRE(value->isA<TensorView>() && value->as<TensorView>()->rank() == input->rank(),
              "{}: expected a tensor of rank {} to write to {}, but got {}", op, input->rank(), input->toString(),
              value->toString());
}

void require_updatable(std::string_view op, const Fusion& fusion, const Val* value, const Val* input) {
  fusion.requireOwned(op, value);
  fusion.requireOwned(op, input);
  NVF_REQUIRE(input->isFusionInput() && input->isA<TensorView>() && !input->as<TensorView>()->isCpuScalar(),
              "{}: alias_input must be a tensor input of the fusion and not a CPU scalar, but got {}", op,
              input->toString());
  require_writable(op, value, input->as<TensorView>());
  NVF_REQUIRE(std::ranges::count(fusion.updates(), input, &Fusion::Update::input) == 0,
              "{}: {} is written in place already", op, input->toString());
}

bool only_views(const Expr& expr) {
  switch (expr.kind()) {
    case OpKind::Broadcast:
    case OpKind::Expand:
    case OpKind::Permute:
    case OpKind::Squeeze:
    case OpKind::Reshape:
    case OpKind::Slice:
    case OpKind::Select:
      return true;
    default:
      return false;
  }
}

void require_evaluable(std::string_view op, const Val* output, const Val* input) {
  const Val* base = output;
  while (base->definition() && only_views(*base->definition())) base = base->definition()->input(0);
  const bool is_library_result = base->definition() && base->definition()->kind() == OpKind::Library;
  NVF_REQUIRE(is_library_result || base->isFusionInput(),
              "{}: Evaluate is for a view of an input or the result of a library call, but {} needs a kernel", op,
              output->toString());
  NVF_REQUIRE(!input || input == base, "{}: {} is not a view of {}", op, output->toString(), input->toString());
}

}  // namespace

Fusion::Fusion() = default;

Fusion::Fusion(const Fusion& other) : Fusion() { copy(&other, this); }

Fusion::Fusion(Fusion&& other) noexcept { swap(other); }

Fusion& Fusion::operator=(const Fusion& other) {
  if (this != &other) copy(&other, this);
  return *this;
}

Fusion& Fusion::operator=(Fusion&& other) noexcept {
  if (this != &other) Fusion(std::move(other)).swap(*this);
  return *this;
}

Fusion::~Fusion() = default;

IrCloner Fusion::copy(const Fusion* from, Fusion* to) {
  NVF_REQUIRE(from && to, "Fusion::copy: expected two fusions, but got a null pointer");
  if (from == to) return from->identityCloner();
  Fusion made;
  IrCloner cloner = made.copyNodes(*from);
  State& state = made.state_ = from->state_;
  for (std::vector<Val*>* vals : {&state.inputs, &state.outputs, &state.hidden}) *vals = cloner.clone(*vals);
  for (Update& update : state.updates) update = {cloner.clone(update.value), cloner.clone(update.input)};
  state.evaluated = cloner.clone(state.evaluated);
  state.exact_mappings = cloner.clone(state.exact_mappings);
  // Clone functions see the nodes in the fusion that will keep them.
  to->swap(made);
  try {
    to->copyManaged(*from, cloner);
  } catch (...) {
    to->swap(made);
    throw;
  }
  return cloner;
}

void Fusion::swap(Fusion& other) noexcept {
  swapNodes(other);
  swapManaged(other);
  std::swap(state_, other.state_);
}

void Fusion::clear() noexcept { *this = Fusion(); }

void Fusion::addInput(Val* input) {
  requireOwned("addInput", input);
  NVF_REQUIRE(!input->isA<IterDomain>(), "addInput: expected a tensor or a scalar, but got an axis");
  NVF_REQUIRE(!input->definition() && !input->value(), "addInput: {} is computed or constant, so it cannot be an input",
              input->toString());
  NVF_REQUIRE(!input->is_input_, "addInput: {} is an input already", input->toString());
  NVF_REQUIRE(std::ssize(state_.inputs) < kMostArguments, "addInput: a fusion has at most {} inputs", kMostArguments);
  input->is_input_ = true;
  state_.inputs.push_back(input);
}

void Fusion::addOutput(Val* output) {
  if (std::erase(state_.hidden, output) != 0) std::erase(state_.outputs, output);
  addOutputInternal(output);
}

void Fusion::addOutputInternal(Val* output) {
  requireOwned("add_output", output);
  NVF_REQUIRE(!output->isA<IterDomain>(), "add_output: expected a tensor or a scalar, but got an axis");
  NVF_REQUIRE(std::ssize(state_.outputs) < kMostArguments, "add_output: a fusion has at most {} outputs",
              kMostArguments);
  output->is_output_ = true;
  state_.outputs.push_back(output);
}

void Fusion::removeInput(Val* input) {
  requireOwned("removeInput", input);
  NVF_REQUIRE(input->is_input_, "removeInput: {} is not an input", input->toString());
  NVF_REQUIRE(std::ranges::count(updates(), input, &Update::input) == 0 &&
                  std::ranges::count(state_.evaluated, input, &Evaluated::second) == 0,
              "removeInput: an output is an alias of {}; remove that first", input->toString());
  input->is_input_ = false;
  std::erase(state_.inputs, input);
}

void Fusion::requireOutput(std::string_view op, const Val* val) const {
  requireOwned(op, val);
  NVF_REQUIRE(std::ranges::count(results(), val) != 0, "{}: {} is not an output", op, val->toString());
}

void Fusion::removeOutput(Val* output) {
  requireOutput("removeOutput", output);
  output->is_output_ = false;
  std::erase(state_.outputs, output);
  std::erase(state_.hidden, output);
  std::erase_if(state_.updates, [&](const Update& update) { return update.value == output; });
  std::erase_if(state_.evaluated, [&](const Evaluated& each) { return each.first == output; });
}

void Fusion::replaceOutput(Val* output, Val* replacement) {
  requireOutput("replaceOutput", output);
  requireOwned("replaceOutput", replacement);
  NVF_REQUIRE(!replacement->isA<IterDomain>(), "replaceOutput: expected a tensor or a scalar, but got an axis");
  if (output == replacement) return;
  // Being hidden belongs to a value, not to one of its places.
  NVF_REQUIRE(!replacement->is_output_ ||
                  std::ranges::count(state_.hidden, output) == std::ranges::count(state_.hidden, replacement),
              "replaceOutput: {} is an output already, and only one of it and {} is hidden", replacement->toString(),
              output->toString());
  for (const Update& update : updates()) {
    if (update.value == output) require_writable("replaceOutput", replacement, update.input);
  }
  for (const auto& [value, input] : state_.evaluated) {
    if (value == output) require_evaluable("replaceOutput", replacement, input);
  }

  replacement->is_output_ |= std::exchange(output->is_output_, false);
  std::ranges::replace(state_.outputs, output, replacement);
  std::ranges::replace(state_.hidden, output, replacement);
  for (Update& update : state_.updates) {
    if (update.value == output) update.value = replacement;
  }
  for (Evaluated& each : state_.evaluated) {
    if (each.first == output) each.first = replacement;
  }
}

void Fusion::removeVal(Val* val) {
  requireOwned("removeVal", val);
  NVF_REQUIRE(!val->is_input_, "removeVal: {} is an input; call removeInput first", val->toString());
  NVF_REQUIRE(std::ranges::count(results(), val) == 0, "removeVal: {} is an output; call removeOutput first",
              val->toString());
  if (!val->isA<TensorView>()) {
    const TensorView* tensor = tensorBuiltOn(val);
    NVF_REQUIRE(!tensor, "removeVal: {} is an axis or an extent of {}", val->toString(), tensor->toString());
  }
  std::vector<Val*> removed{val};
  // Axes that no tensor has go with their extent.
  for (IterDomain* id : nodesOf<IterDomain>()) {
    if (id->extent() == val) removed.push_back(id);
  }
  for (Val* each : removed) removeWithExprs(each);
  std::erase_if(state_.exact_mappings,
                [&](const auto& ids) { return !inContainer(ids.first) || !inContainer(ids.second); });
}

void Fusion::addUpdate(Val* value, TensorView* input) {
  require_updatable("add_output", *this, value, input);
  state_.updates.push_back({value, input});
}

void Fusion::aliasOutputToInput(Val* output, Val* input, AllocationType type) {
  constexpr std::string_view op = "aliasOutputToInput";
  NVF_REQUIRE(type == AllocationType::ReuseBuffer || type == AllocationType::Evaluate,
              "{}: expected ReuseBuffer or Evaluate; an output with no alias is New already", op);
  NVF_REQUIRE(getOutputAlias(output).type == AllocationType::New, "{}: {} has an alias already", op,
              output->toString());
  if (type == AllocationType::Evaluate) {
    requireOutput(op, output);
    if (input) requireOwned(op, input);
    require_evaluable(op, output, input);
    state_.evaluated.emplace_back(output, input);
    return;
  }
  require_updatable(op, *this, output, input);
  state_.updates.push_back({output, input->as<TensorView>()});
  if (output->is_output_) return;
  addOutputInternal(output);
  state_.hidden.push_back(output);
}

AliasInfo Fusion::getOutputAlias(const Val* output) const {
  requireOwned("getOutputAlias", output);
  if (const auto update = std::ranges::find(updates(), output, &Update::value); update != updates().end()) {
    const bool is_hidden = !output->is_output_ || std::ranges::count(state_.hidden, output) != 0;
    return {AllocationType::ReuseBuffer, update->input, is_hidden};
  }
  const auto found = std::ranges::find(state_.evaluated, output, &Evaluated::first);
  return found == state_.evaluated.end() ? AliasInfo{} : AliasInfo{AllocationType::Evaluate, found->second};
}

void Fusion::registerExactMapping(IterDomain* id0, IterDomain* id1) {
  NVF_REQUIRE(id0 && id1, "registerExactMapping: expected two axes, but got a null pointer");
  requireOwned("registerExactMapping", id0);
  requireOwned("registerExactMapping", id1);
  const std::optional<int64_t> size0 = id0->extent()->constantInt();
  const std::optional<int64_t> size1 = id1->extent()->constantInt();
  NVF_REQUIRE(!size0 || !size1 || size0 == size1, "registerExactMapping: {} and {} differ in size", id0->toString(),
              id1->toString());
  state_.exact_mappings.emplace_back(id0, id1);
}

DisjointSets<IterDomain*> Fusion::registeredExactMappings() const {
  DisjointSets<IterDomain*> sets;
  for (const auto& [id0, id1] : state_.exact_mappings) sets.mapEntries(id0, id1);
  return sets;
}

void Fusion::setExpectedDynamicSmemBytes(int64_t bytes) {
  NVF_REQUIRE(bytes >= -1, "setExpectedDynamicSmemBytes: expected a size or -1, but got {}", bytes);
  state_.expected_smem_bytes = bytes;
}

}  // namespace nvfuser

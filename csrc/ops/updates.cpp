#include "ops/updates.h"

#include "ops/arith.h"

namespace nvfuser {
namespace {

/// The key of managed data that holds the name of the tensor which an op writes to `input`. Copies keep both names.
std::string key_of(const TensorView* input) { return "nvfuser.update_by_op." + std::to_string(input->name()); }

}  // namespace

TensorView* input_behind(TensorView* x) {
  const Expr* definition = x->definition();
  Val* source = definition && definition->kind() == OpKind::Cast ? definition->input(0) : x;
  return source->isFusionInput() ? source->as<TensorView>() : nullptr;
}

TensorView* latest_value(TensorView* input) {
  const Fusion& fusion = *input->fusion();
  const std::optional<int64_t> written = fusion.getManagedSafe<int64_t>(key_of(input));
  for (const Fusion::Update& update : fusion.updates()) {
    if (update.input == input && update.value->name() == written) return update.value->as<TensorView>();
  }
  return input;
}

void update_input(TensorView* value, TensorView* input) {
  Fusion& fusion = IrBuilder::activeFusion();
  if (TensorView* earlier = latest_value(input); earlier != input) fusion.removeOutput(earlier);
  Val* written = maybeCastOp(input->dtype(), value);
  fusion.addUpdate(written, input);
  fusion.manage(key_of(input), written->name());
}

}  // namespace nvfuser

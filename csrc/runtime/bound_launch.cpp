#include "runtime/bound_launch.h"

#include <algorithm>

#include "runtime/launching.h"

namespace nvfuser {
namespace {

using Kind = kir::Parameter::Kind;

Place place_of(const Program& program, Program::Slot slot, int64_t offset) {
  const auto in = [&](const Program::Pool& pool) -> std::optional<Place> {
    const auto member = std::ranges::find(pool.members, slot, &std::pair<Program::Slot, int64_t>::first);
    return member == pool.members.end() ? std::nullopt : std::optional(Place{pool.slot, member->second + offset});
  };
  for (const Program::Step& step : program.steps) {
    if (const std::optional<Place> found = in(step.pool)) return *found;
  }
  return in(program.pool).value_or(Place{slot, offset});
}

}  // namespace

BoundLaunch::BoundLaunch(const Program& program, const Program::Kernel& kernel, std::span<const Argument> arguments)
    : compiled_(kernel.compiled), shape_(kernel.printed.launch), shared_bytes_(kernel.printed.shared_bytes) {
  for (const kir::Parameter& parameter : kernel.printed.parameters) {
    kinds_.push_back(parameter.kind);
    values_.push_back(parameter.kind == Kind::Scalar ? scalar_bytes(arguments[parameter.source], parameter.dtype)
                                                     : parameter.fixed);
    if (parameter.kind == Kind::Tensor)
      places.push_back(place_of(program, static_cast<Program::Slot>(parameter.source), 0));
    if (parameter.kind == Kind::Workspace) places.push_back(place_of(program, kernel.workspace, parameter.source));
  }
}

void BoundLaunch::launch(std::span<char* const> buffers, Stream stream) const {
  // A warm call reuses these. The driver has copied them by the time the launch returns.
  thread_local std::vector<char*> pointers;
  thread_local std::vector<const void*> parameters;
  pointers.clear();
  parameters.clear();
  for (const auto& [buffer, offset] : places) pointers.push_back(buffers[buffer] + offset);
  int32_t number = 0;
  for (size_t i = 0, next = 0; i < kinds_.size(); ++i) {
    const bool is_pointer = kinds_[i] == Kind::Tensor || kinds_[i] == Kind::Workspace;
    parameters.push_back(is_pointer ? static_cast<const void*>(&pointers[next++]) : &values_[i]);
    if (kinds_[i] == Kind::Launch) parameters.back() = &number;
  }
  launch_each(*compiled_, shape_, shared_bytes_, parameters, number, stream);
}

}  // namespace nvfuser

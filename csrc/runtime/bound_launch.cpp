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
    : compiled_(kernel.compiled), printed_(kernel.printed) {
  for (kir::Parameter& parameter : printed_.parameters) {
    if (parameter.kind == Kind::Scalar) parameter.fixed = scalar_bytes(arguments[parameter.source], parameter.dtype);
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
  for (size_t next = 0; const kir::Parameter& parameter : printed_.parameters) {
    const bool is_pointer = parameter.kind == Kind::Tensor || parameter.kind == Kind::Workspace;
    parameters.push_back(is_pointer ? static_cast<const void*>(&pointers[next++]) : &parameter.fixed);
    if (parameter.kind == Kind::Launch) parameters.back() = &number;
  }
  launch_each(*compiled_, printed_, parameters, number, stream);
}

}  // namespace nvfuser

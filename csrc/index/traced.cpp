#include "index/traced.h"

#include <memory_resource>
#include <unordered_map>

#include "support/require.h"

namespace nvfuser {

struct Trace::Recording {
  /// A function, and the value and the step of each operand.
  using Call = std::array<int64_t, 5>;
  struct CallHash {
    size_t operator()(const Call& call) const { return hash_range(0, call); }
  };

  Recording() {
    NVF_ENSURE(!current);
    current = this;
  }
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording() { current = nullptr; }

  Traced add(const Step& step) {
    Traced result = step.value;
    result.step_ = static_cast<uint32_t>(steps.size());
    steps.push_back(step);
    return result;
  }

  // An operator has no other way to find it. Only integers that come from its inputs look here.
  static inline thread_local Recording* current = nullptr;

  std::vector<Step> steps{1};
  std::pmr::monotonic_buffer_resource arena;
  /// The simplifier asks the same few questions again and again.
  std::pmr::unordered_map<Call, Traced, CallHash> results{&arena};
};

Traced Traced::recorded(Function function, Traced a, Traced b) {
  Trace::Recording* const recording = Trace::Recording::current;
  NVF_ENSURE(recording);
  const auto [entry, is_new] =
      recording->results.try_emplace({reinterpret_cast<int64_t>(function), a.value_, a.step_, b.value_, b.step_});
  if (is_new) entry->second = recording->add({function, a.as_result(), b.as_result(), function(a.value_, b.value_)});
  return entry->second;
}

void Traced::pin(uint32_t step) {
  NVF_ENSURE(Trace::Recording::current);
  Trace::Recording::current->steps[step].is_pinned = true;
}

Trace Trace::record(std::span<const int64_t> inputs, const std::function<void(std::span<const Traced>)>& body) {
  Recording recording;
  std::vector<Traced> traced;
  traced.reserve(inputs.size());
  for (const int64_t input : inputs) traced.push_back(recording.add({.value = input}));
  body(traced);
  Trace trace;
  trace.steps_ = recording.steps;
  trace.input_count_ = inputs.size();
  return trace;
}

std::optional<std::vector<int64_t>> Trace::replay(std::span<const int64_t> inputs) const {
  NVF_ENSURE(inputs.size() == input_count_);
  std::vector<int64_t> values(steps_.size());
  const auto value_of = [&](Traced::Result operand) { return operand.step ? values[operand.step] : operand.value; };
  // In this order no step runs unless the recorded code would have run it too, so none divides by zero.
  for (size_t i = 1; i < steps_.size(); ++i) {
    const Step& step = steps_[i];
    values[i] = step.function ? step.function(value_of(step.a), value_of(step.b)) : inputs[i - 1];
    if (step.is_pinned && values[i] != step.value) return std::nullopt;
  }
  return values;
}

}  // namespace nvfuser

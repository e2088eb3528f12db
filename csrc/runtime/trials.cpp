#include "runtime/trials.h"

#include <algorithm>
#include <numeric>

#include "support/stats.h"

namespace nvfuser {
namespace {

/// Each stage runs the programs that are left this many times, and then keeps those within a margin of the quickest.
struct Stage {
  int runs;
  double margin_share;
  double margin_seconds;
};
constexpr std::array<Stage, 3> kStages = {{{3, 0.01, 1e-6}, {6, 0.004, 0.3e-6}, {12, 0, 0}}};
/// A program that has been timed for this long is known well enough.
constexpr double kEnoughSeconds = 0.002;

double median(std::vector<double> samples) {
  const auto middle = samples.begin() + std::ssize(samples) / 2;
  std::ranges::nth_element(samples, middle);
  return *middle;
}

}  // namespace

Trials::Trials(std::span<const Argument> arguments, const Device& device, Stream stream, Host& host, StreamTimer& timer)
    : originals_(arguments),
      arguments_(arguments.begin(), arguments.end()),
      device_(device),
      stream_(stream),
      host_(host),
      timer_(timer),
      swept_(host.allocate({DataType::Byte, {timer_.sweep_bytes()}, {1}}, device.index())) {}

void Trials::copy_written(const Program& program) {
  for (const Program::Slot slot : program.written_arguments) {
    Argument& argument = arguments_[slot];
    if (copies_.contains(slot)) continue;
    int64_t elements = 1;
    for (size_t axis = 0; axis < argument.sizes.size(); ++axis)
      elements += std::max<int64_t>(argument.sizes[axis] - 1, 0) * argument.strides[axis];
    const int64_t size = dataTypeSize(argument.dtype);
    const int64_t offset = reinterpret_cast<int64_t>(argument.data) % Node::kVectorBytes / size;
    HostTensor memory = host_.allocate({argument.dtype, {offset + elements}, {1}}, device_.index());
    const TensorLayout layout{argument.dtype,
                              {argument.sizes.begin(), argument.sizes.end()},
                              {argument.strides.begin(), argument.strides.end()}};
    HostTensor tensor = host_.view(memory.handle.get(), layout, offset);
    argument.data = static_cast<char*>(memory.data) + offset * size;
    argument.handle = tensor.handle.get();
    copies_.emplace(slot, Copy{std::move(memory), std::move(tensor), product(layout.sizes) > 0 ? elements * size : 0});
  }
}

double Trials::run(const Program& program, double head_start) {
  for (const auto& [slot, copy] : copies_) {
    if (copy.bytes > 0) timer_.copy(arguments_[slot].data, originals_[slot].data, copy.bytes);
  }
  timer_.sweep(swept_.data, head_start);
  const double start = Period::now();
  timer_.mark();
  const std::vector<HostTensor> results = program.run(arguments_, device_, stream_, host_);
  timer_.mark();
  ++stats().tuning_trials;
  return Period::now() - start;
}

std::vector<double> Trials::intervals() {
  std::vector<double> seconds;
  host_.while_unlocked([&] { seconds = timer_.intervals(); });
  return seconds;
}

std::vector<double> Trials::seconds_of(std::span<const Program> programs) {
  for (const Program& program : programs) copy_written(program);
  // A first run loads code and fills the allocator, so the second shows how long the host needs.
  std::vector<double> head_starts;
  for (const Program& program : programs) {
    run(program, 0);
    head_starts.push_back(3 * run(program, 0));
    intervals();
  }
  std::vector<std::vector<double>> samples(programs.size());
  std::vector<double> seconds(programs.size());
  std::vector<size_t> left(programs.size());
  std::iota(left.begin(), left.end(), 0);
  for (const Stage& stage : kStages) {
    for (int turn = 0; turn < stage.runs; ++turn) {
      // The first run after a wait is slower than the rest, so it does not count.
      run(programs[left.back()], head_starts[left.back()]);
      for (const size_t i : left) run(programs[i], head_starts[i]);
      const std::vector<double> timed = intervals();
      for (size_t at = 0; at < left.size(); ++at) samples[left[at]].push_back(timed[at + 1]);
    }
    for (const size_t i : left) seconds[i] = median(samples[i]);
    const double least = std::ranges::min(seconds);
    const double most = least * (1 + stage.margin_share) + stage.margin_seconds;
    std::erase_if(left, [&](size_t i) { return i > 0 && seconds[i] > most; });
    if (left.size() < 2 || least * static_cast<double>(samples[left[0]].size()) > kEnoughSeconds) break;
  }
  return seconds;
}

}  // namespace nvfuser

// One decision is tuned at a time, by timing the whole program with each alternative. So a kernel is measured beside
// its real neighbours, and a choice of kernels for the graph is measured as any other.

#include "compiler/tuner.h"

#include <algorithm>
#include <numeric>

#include "compiler/alternatives.h"
#include "compiler/assemble.h"
#include "driver/gpu.h"
#include "graph/bind.h"
#include "runtime/trials.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

/// What could take the place of some of a draft's steps, by their positions.
using Replacements = std::map<size_t, std::vector<Draft::Step>>;

Draft replaced(Draft made, const Replacements& replacements) {
  for (size_t position = 0; Draft::Step& step : std::exchange(made.steps, {})) {
    const auto found = replacements.find(position++);
    if (found == replacements.end()) {
      made.steps.push_back(std::move(step));
    } else {
      made.steps.insert(made.steps.end(), found->second.begin(), found->second.end());
    }
  }
  return made;
}

Program program_of(Draft made) {
  Program program = assemble(std::move(made), false);
  program.origins.reset();
  return program;
}

std::string classes_of(const Draft& made) {
  std::string text;
  for (const Draft::Step& step : made.steps) text += class_of(made.fusion, step) + '\n';
  return text;
}

int64_t bytes_made(const Draft& made) {
  int64_t bytes = 0;
  for (const Program program = program_of(made); const TensorLayout& layout : program.layouts)
    bytes += product(layout.sizes) * dataTypeSize(layout.dtype);
  return bytes;
}

/// Which of the steps are worth tuning. It goes by their sizes, so that every process tunes the same ones.
std::vector<bool> steps_that_matter(const Draft& made, const Target& target) {
  constexpr int64_t kBytesForElement = 4;
  std::vector<double> seconds;
  for (const Draft::Step& step : made.steps) {
    const int64_t bytes = kBytesForElement * size_of(made.fusion, step.segments).elements;
    seconds.push_back(fitted::kLaunchNanoseconds / 1e9 +
                      static_cast<double>(bytes) / static_cast<double>(target.bytes_per_second));
  }
  const double least_gain = std::reduce(seconds.begin(), seconds.end()) * fitted::kLeastGainPermille / 1e3;
  std::vector<bool> matters;
  for (size_t position = 0; const Draft::Step& step : made.steps) {
    const bool is_bound_by_bytes = made.fusion.parts.segments[step.segments[0]].form == Form::Sweeps;
    matters.push_back(seconds[position++] * fitted::kMostGainPercent / 100 > least_gain || !is_bound_by_bytes);
  }
  return matters;
}

/// The first time is that of the choice in hand, which stays unless another is clearly quicker.
size_t quickest_of(const std::vector<double>& seconds) {
  const auto best = std::ranges::min_element(seconds);
  const double least = std::max(seconds[0] * fitted::kLeastGainPermille / 1e3, fitted::kLeastGainNanoseconds / 1e9);
  return *best + least < seconds[0] ? best - seconds.begin() : 0;
}

bool draws_in_library(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    const auto* call = node.if_is<attributes::Library>();
    return call && call->op->name == "sdpfa_fwd";
  });
}

/// Shows a count of decisions for as long as it lives.
class Progress {
 public:
  Progress(Host& host, size_t total) : host_(host), total_(total) { show(); }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    try {
      if (std::exchange(done_, total_) < total_) show();
    } catch (...) {  // NOLINT(bugprone-empty-catch): another error is on its way
    }
  }

  void advance() {
    if (done_ == total_) return;
    ++done_;
    show();
  }

 private:
  void show() {
    if (total_ > 0) host_.show_tuning(done_, total_);
  }

  Host& host_;
  size_t total_;
  size_t done_ = 0;
};

class Tuner {
 public:
  Tuner(const Loader& loader, Options options, Stream stream)
      : loader_(loader),
        host_(loader.host),
        options_(std::move(options)),
        stream_(stream),
        timer_(loader.device.timer(stream)) {}

  Draft run() && {
    Draft made = loader_.loaded_draft(options_);
    if (stream_.is_capturing) obstacle_ = "the stream is capturing a CUDA graph; call it once before the capture";
    if (draws_in_library(made.fusion.graph)) obstacle_ = "its attention could draw from torch's generator";
    if (!loader_.device.why_no_compiling().empty()) obstacle_ = "its candidates cannot be compiled here";
    const std::vector<GraphAlternative> alternatives =
        graph_alternatives(bind_arguments(loader_.fusion, loader_.arguments).graph, made, options_);
    const std::string names = alternatives.empty() ? "" : graph_record(made, alternatives);
    Options chosen = options_;
    for (const GraphAlternative& alternative : alternatives) {
      if (names.find(alternative.name + '\n') != std::string::npos) alternative.apply(chosen);
    }
    made = with_tuned_kernels(names.empty() ? std::move(made) : loader_.loaded_draft(chosen));
    if (has_skipped_ && timer_)
      host_.log(LogLevel::Warning, fmt::format("a fusion is not tuned for these inputs, because {}", obstacle_));
    return made;
  }

 private:
  /// The kernels of one class, and what could take their place.
  struct Decision {
    std::string key;
    std::vector<size_t> positions;
    /// It has the name of a candidate, or is empty for the planner's choices.
    std::optional<std::string> record;
    std::vector<std::pair<std::string, Replacements>> candidates;

    bool is_open() const { return !record && !candidates.empty(); }
  };

  /// The target's figures tell models of GPU apart, and the shares of one that green contexts have.
  std::string key_of(const std::string& subject) const {
    const Target& target = loader_.target;
    return fmt::format("{} sm_{}, {} SMs, {} bytes shared, {} bytes a second\n{}",
                       loader_.device.index() == Argument::kCpu ? "emulated" : "real", target.architecture,
                       target.sm_count, target.shared_bytes_per_block, target.bytes_per_second, subject);
  }

  /// It is asked wherever a record is missing.
  bool must_skip() {
    has_skipped_ |= !obstacle_.empty();
    return !obstacle_.empty();
  }

  /// Returns the names of the alternatives that gain, a line for each.
  std::string graph_record(const Draft& first, const std::vector<GraphAlternative>& alternatives) {
    const std::string key = key_of("graph\n" + classes_of(first));
    if (std::optional<std::string> record = read_record(key)) return std::move(*record);
    if (must_skip()) return "";
    std::string names;
    Options options = options_;
    std::set<std::string> tried = {classes_of(first)};
    std::vector<Draft> ahead;
    for (const GraphAlternative& alternative : alternatives) {
      Options changed = options;
      alternative.apply(changed);
      ahead.push_back(draft(loader_.fusion, loader_.arguments, changed, loader_.target));
    }
    Program untuned = program_of(first);
    Program best = program_of(with_tuned_kernels(first, ahead));
    for (const GraphAlternative& alternative : alternatives) {
      if (must_skip()) break;
      Options changed = options;
      alternative.apply(changed);
      const Draft other = loader_.loaded_draft(changed);
      const int64_t most_bytes = std::max(fitted::kMostMemoryGrowth * bytes_made(first), fitted::kLittleMemory);
      if (!tried.insert(classes_of(other)).second || bytes_made(other) > most_bytes) continue;
      std::vector<double> seconds = seconds_of({untuned, program_of(other)});
      if (seconds.empty() || 100 * seconds[1] > fitted::kWorthTuningPercent * seconds[0]) continue;
      Program tuned = program_of(with_tuned_kernels(other));
      seconds = seconds_of({best, tuned});
      if (seconds.empty() || quickest_of(seconds) == 0) continue;
      log_choice(alternative.name, seconds);
      names += alternative.name + '\n';
      options = std::move(changed);
      untuned = program_of(other);
      best = std::move(tuned);
    }
    return must_skip() || !timer_ ? "" : keep_record(key, names);
  }

  /// Without a device that can launch them, the candidates are still compiled, for a later call to find on disk.
  /// The kernels of the drafts `ahead` are compiled beside them, which keeps more cores busy.
  Draft with_tuned_kernels(Draft made, std::span<Draft> ahead = {}) {
    std::vector<Decision> decisions = decisions_of(made);
    Progress progress(host_, timer_ ? std::ranges::count_if(decisions, &Decision::is_open) : 0);
    load_candidates(decisions, ahead);
    Replacements chosen;
    for (Decision& decision : decisions) {
      if (decision.is_open()) {
        measure(decision, made, chosen);
        progress.advance();
      }
      for (auto& [name, replacements] : decision.candidates) {
        if (name == decision.record) chosen.merge(replacements);
      }
    }
    return replaced(std::move(made), chosen);
  }

  /// A decision that has a record gets no candidate but that.
  std::vector<Decision> decisions_of(const Draft& made) {
    std::vector<Decision> decisions;
    const std::vector<bool> matters = steps_that_matter(made, loader_.target);
    for (size_t position = 0; position < made.steps.size(); ++position) {
      if (!made.steps[position].constraints || !matters[position]) continue;
      std::string key = key_of(class_of(made.fusion, made.steps[position]));
      auto found = std::ranges::find(decisions, key, &Decision::key);
      if (found == decisions.end()) found = decisions.insert(found, {std::move(key)});
      found->positions.push_back(position);
    }
    for (Decision& decision : decisions) {
      decision.record = read_record(decision.key);
      if (decision.record == "") continue;
      const std::vector<std::string> names =
          decision.record ? std::vector{*decision.record}
                          : candidate_names(made.fusion, made.steps[decision.positions[0]], loader_.target);
      if (!decision.record && (names.empty() || must_skip())) continue;
      for (const std::string& name : names) add_candidate(decision, made, name);
    }
    return decisions;
  }

  void add_candidate(Decision& decision, const Draft& made, const std::string& name) const {
    Replacements replacements;
    for (const size_t position : decision.positions) {
      Constraints constraints = made.steps[position].constraints.value_or(Constraints());
      constraints.candidate = name;
      replacements[position] =
          write_kernels(made.fusion, made.steps[position].segments, options_, loader_.target, constraints);
      for (Draft::Step& step : replacements[position]) {
        if (!step.kernel || !fits_grid(*step.kernel)) return;
        step.kernel->description += "; the tuner chose this";
      }
    }
    decision.candidates.emplace_back(name, std::move(replacements));
  }

  void load_candidates(std::vector<Decision>& decisions, std::span<Draft> ahead) const {
    std::vector<Draft::Step*> steps;
    for (Draft& other : ahead) {
      for (Draft::Step& step : other.steps) steps.push_back(&step);
    }
    for (Decision& decision : decisions) {
      for (auto& candidate : decision.candidates) {
        for (auto& written : candidate.second) {
          for (Draft::Step& step : written.second) steps.push_back(&step);
        }
      }
    }
    loader_.load(steps, options_);
  }

  void measure(Decision& decision, const Draft& made, const Replacements& chosen) {
    if (!timer_ || must_skip()) return;
    std::vector<Program> programs = {program_of(replaced(made, chosen))};
    for (const auto& candidate : decision.candidates) {
      Replacements both = candidate.second;
      both.insert(chosen.begin(), chosen.end());
      programs.push_back(program_of(replaced(made, both)));
    }
    const std::vector<double> seconds = seconds_of(programs);
    if (seconds.empty()) return;
    const size_t quickest = quickest_of(seconds);
    const std::string name = quickest == 0 ? "" : decision.candidates[quickest - 1].first;
    const std::optional<Program::Kernel>& kernel = made.steps[decision.positions[0]].kernel;
    log_choice(
        fmt::format("{} takes {}", kernel ? kernel->printed.name : "", quickest == 0 ? "the planner's choices" : name),
        seconds);
    decision.record = keep_record(decision.key, name);
  }

  void log_choice(const std::string& choice, const std::vector<double>& seconds) const {
    host_.log(LogLevel::Info, fmt::format("tuned among {}, from {:.2f} us to {:.2f} us: {}", seconds.size(),
                                          seconds[0] * 1e6, seconds[quickest_of(seconds)] * 1e6, choice));
  }

  /// The result is empty if they cannot be timed.
  std::vector<double> seconds_of(const std::vector<Program>& programs) {
    if (!timer_ || must_skip()) return {};
    try {
      if (!trials_) trials_.emplace(loader_.arguments, loader_.device, stream_, host_, *timer_);
      return trials_->seconds_of(programs);
    } catch (const std::exception& error) {
      if (!dynamic_cast<const GpuOutOfMemory*>(&error) && !host_.is_out_of_memory(error)) throw;
    }
    trials_.reset();
    obstacle_ = "there is too little memory for trials on copies of its tensors";
    has_skipped_ = true;
    return {};
  }

  const Loader& loader_;
  Host& host_;
  Options options_;
  Stream stream_;
  /// It is null if the device cannot launch kernels.
  std::unique_ptr<StreamTimer> timer_;
  std::optional<Trials> trials_;
  /// It says why nothing can be timed in this call.
  std::string_view obstacle_;
  bool has_skipped_ = false;
};

}  // namespace

Draft tuned_draft(const Loader& loader, const Options& options, Stream stream) {
  // Those choices are the user's, and unoptimised code is not worth timing.
  if (!options.auto_schedule || options.constraints.fixed.index() != 0 || options.kernel_debug)
    return loader.loaded_draft(options);
  return Tuner(loader, options, stream).run();
}

}  // namespace nvfuser

#pragma once

#include "compiler/options.h"
#include "runtime/program.h"

namespace nvfuser {

/// Runs one fusion, keeping a launch plan for each signature that it has seen lately.
class Executor {
 public:
  Executor(Fusion fusion, const Options& options);

  const Fusion& fusion() const { return fusion_; }
  const Options& options() const { return options_; }

  /// Where the tensors are: a CUDA ordinal or Argument::kCpu, or nothing if there are none.
  /// Refuses tensors that disagree with each other or with the request.
  std::optional<int> device_of(std::span<const Argument> arguments, std::optional<int> requested) const;

  std::vector<HostTensor> execute(std::span<const Argument> arguments, Device& device, Host& host,
                                  const Program::Observer& observer = nullptr);
  /// What a call with these arguments would run, which it compiles if need be.
  std::shared_ptr<const Program> prepare(std::span<const Argument> arguments, Device& device, Host& host);
  /// Compiles what a call with these arguments would run, with the general kernels and those for a CUDA graph that
  /// might take their place. It leaves the host's generator alone.
  std::shared_ptr<const Program> rehearse(std::span<const Argument> arguments, Device& device, Host& host);
  /// What a call with these arguments would run, if that is compiled already.
  std::shared_ptr<const Program> program_for(std::span<const Argument> arguments, Device& device, Host& host);
  /// Another caller starts to share it, whose sizes do not show that the lengths of its rows vary.
  void forget_lengths();
  /// Returns what the latest call ran, or null before the first.
  std::shared_ptr<const Program> last_program() { return programs_.most_recent(); }

  /// All that a launch plan depends on, but for its stream's share of the GPU and the host's deterministic mode.
  using Signature = std::vector<int64_t>;
  Signature signature_of(std::span<const Argument> arguments, int device) const;

 private:
  struct SignatureHash {
    size_t operator()(const Signature& signature) const { return hash_range(0, signature); }
  };
  static constexpr size_t kSignaturesKept = 1024;

  Signature signature_on(std::span<const Argument> arguments, const Device& device, Stream stream, Host& host) const;
  std::shared_ptr<const Program> found_or_compiled(std::span<const Argument> arguments, Device& device, Stream stream,
                                                   Host& host);

  Fusion fusion_;
  Options options_;
  std::vector<bool> decides_shapes_;
  std::vector<bool> is_cpu_scalar_;
  std::vector<size_t> written_;
  /// Only then does the host's deterministic mode matter.
  bool scatters_ = false;
  std::shared_ptr<History> history_;
  LruCache<Signature, Program, SignatureHash> programs_{kSignaturesKept};
};

}  // namespace nvfuser

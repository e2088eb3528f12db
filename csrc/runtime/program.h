#pragma once

#include "driver/device.h"
#include "graph/arguments.h"
#include "plan/family.h"

namespace nvfuser {

struct Origins;

/// Whether kernels could use this tensor in place of one that was allocated with this layout.
bool has_layout(const Argument& tensor, const TensorLayout& layout);

/// The launch plan for one signature. Running it allocates, patches pointers and launches; it never sees the IR.
struct Program {
  /// Names a tensor of a call. The first slots are the arguments, and one follows for each of `layouts`.
  using Slot = int32_t;

  struct Kernel {
    /// Its tensor parameters name slots.
    kir::PrintedKernel printed;
    /// The plan, in words.
    std::string description;
    /// It is absent if the kernel is scheduled by hand.
    std::optional<KernelKind> kind;
    int64_t bytes_read_again = 0;
    std::shared_ptr<const CompiledKernel> compiled;
    Slot workspace = -1;
  };

  /// A slot, a view of one, or with no slot a number.
  struct Operand {
    Slot slot = -1;
    std::optional<TensorLayout> view;
    int64_t offset = 0;
    PolymorphicValue number;
    /// It is a result that was written over a spare input, and `view` is its own layout.
    bool takes_over = false;
  };

  struct LibraryCall {
    std::string name;
    /// For a matrix product, this says why it has no kernel.
    std::string_view reason;
    std::vector<Operand> operands;
    std::vector<TensorLayout> results;
    /// A result that nothing uses has the slot -1.
    std::vector<Slot> slots;
  };

  struct Bytes {
    int64_t read = 0;
    /// Later passes over streamed rows read this much again.
    int64_t read_again = 0;
    int64_t written = 0;
    /// What no partition could avoid: the first reading of an input, the writing of an output, and the like for what
    /// library calls take and give.
    int64_t needed = 0;

    Bytes& operator+=(const Bytes& other) {
      return *this = {read + other.read, read_again + other.read_again, written + other.written, needed + other.needed};
    }
  };

  /// Tensors that only kernels see may share one allocation, which lasts until the call ends.
  struct Pool {
    Slot slot = -1;
    /// Each comes with its offset in bytes.
    std::vector<std::pair<Slot, int64_t>> members;
  };

  /// Allocates, runs a kernel or a library call if it has one, and releases.
  struct Step {
    int kernel = -1;
    int call = -1;
    Pool pool;
    std::vector<Slot> allocated;
    std::vector<Slot> released;
    Bytes bytes;

    bool runs_something() const { return kernel >= 0 || call >= 0; }
  };

  /// It is called just before each kernel or library call of a run, and just after.
  using Observer = std::function<void(const Program& program, const Step& step, bool is_done)>;

  /// An argument that it updates in place.
  struct Update {
    Slot slot;
    /// This is the first kernel to write the argument, if any does.
    std::optional<int> kernel;
  };

  Slot argument_count = 0;
  std::vector<TensorLayout> layouts;
  std::vector<Kernel> kernels;
  std::vector<LibraryCall> calls;
  /// The small tensors, which are allocated first.
  Pool pool;
  std::vector<Step> steps;
  std::vector<Operand> results;
  std::vector<Update> updates;
  /// These are the updated arguments, and the spare ones that kernels overwrite.
  std::vector<Slot> written_arguments;
  /// What Options::dump asked to see.
  std::string dump_text;
  /// What its steps read of the arguments, and write of the outputs.
  int64_t input_bytes = 0;
  int64_t output_bytes = 0;
  /// The bandwidth of the GPU that it was planned for.
  int64_t bytes_per_second = 0;
  Period compiling;
  std::shared_ptr<const Origins> origins;

  /// The device must be active.
  std::vector<HostTensor> run(std::span<const Argument> arguments, const Device& device, Stream stream, Host& host,
                              const Observer& observer = nullptr) const;
};

}  // namespace nvfuser

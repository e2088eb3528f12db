#pragma once

#include <map>

#include "driver/described_arguments.h"
#include "runtime/program.h"

namespace nvfuser {

/// A host for one call, which offers the caller's tensors where the program would allocate its results.
class GivenOutputs final : public Host {
 public:
  /// Refuses outputs that cannot hold the program's results, or that overlap an input or each other.
  GivenOutputs(const Program& program, std::span<const Argument> inputs, const KernelArgumentHolder& outputs,
               int device, TensorHost& host);

  /// Copies the results that could not be written in place, and returns the caller's tensors.
  std::vector<HostTensor> fill(std::vector<HostTensor> results);

  HostTensor allocate(const TensorLayout& layout, int device) override;
  HostTensor view(void* base, const TensorLayout& layout, int64_t offset) override {
    return host_.view(base, layout, offset);
  }
  HostTensor share(void* handle) override { return host_.share(handle); }
  void release(void* handle) override { host_.release(handle); }
  void* current_stream(int device) override { return host_.current_stream(device); }
  void mark_written(void* handle) override { host_.mark_written(handle); }
  std::vector<HostTensor> call_library(const std::string& name, const std::vector<LibraryOperand>& operands,
                                       const std::vector<TensorLayout>& results) override {
    return host_.call_library(name, operands, results);
  }
  GeneratorState reserve_random_draws(int device, int64_t draws) override {
    return host_.reserve_random_draws(device, draws);
  }

 private:
  TensorHost& host_;
  DescribedArguments outputs_;
  /// Maps each of the program's layouts that an output has to that output.
  std::map<const TensorLayout*, const Argument*> offered_;
};

}  // namespace nvfuser

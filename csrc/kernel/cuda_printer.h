#pragma once

#include <cstddef>

#include "ir/parameters.h"
#include "kernel/loop_ir.h"

namespace nvfuser::kir {

/// The bytes of one kernel parameter.
struct alignas(16) ParameterBytes {
  std::array<std::byte, 16> bytes{};

  bool operator==(const ParameterBytes&) const = default;
};

/// Encodes a scalar as a kernel takes it. The type is not a narrow float.
ParameterBytes encode(const PolymorphicValue& value, DataType dtype);
/// The same bytes, as two integers.
Words words_of(const PolymorphicValue& value, DataType dtype);

struct Parameter {
  enum class Kind : uint8_t {
    Fixed,      // `fixed`, which starts with a `dtype`, on every call with this signature
    Tensor,     // the address of node `source`
    Scalar,     // the call's argument number `source`, as `dtype`
    Workspace,  // an address `source` bytes into the kernel's workspace
    Launch,     // which of the kernel's launches this is
  };

  Kind kind;
  int64_t source = 0;
  DataType dtype = DataType::Null;
  ParameterBytes fixed;
  /// It is as the kernel's text has it.
  std::string declaration;
  /// Its size, and in a table, where it lies.
  int32_t bytes = 0;
  int32_t offset = 0;
  /// If it is set for a Tensor, the kernel takes the address as part of this.
  std::shared_ptr<const TensorMap> map;
  /// If it is printed while a Trace is recorded, these steps give the two halves of `fixed`.
  std::array<uint32_t, 2> steps{};

  bool operator==(const Parameter&) const = default;
};

struct PrintedKernel {
  std::string name;
  /// The kernel alone. It holds facts about sizes, never the sizes, so equal text means one kernel serves both.
  std::string text;
  std::vector<Parameter> parameters;
  LaunchShape launch;
  int64_t shared_bytes = 0;
  int64_t workspace_bytes = 0;
  /// If it is not empty, the kernel's last argument is this, with each of `parameters` from `first_in_table` on written
  /// into it.
  std::vector<std::byte> table;
  size_t first_in_table = 0;

  bool operator==(const PrintedKernel&) const = default;
};

/// Refuses, naming it, a parameter that the kernel cannot honour.
PrintedKernel print_cuda(const Kernel& kernel, const CompileParams& params = {});

/// The text is only the kernel's statements, for a member function. It is absent if indices need more than 32 bits,
/// or the kernel has tables.
std::optional<PrintedKernel> print_statements(const Kernel& kernel);

/// `extern "C" __global__ void name`, with what limits the kernel's registers.
std::string print_heading(std::string_view name, const LaunchShape& launch, const CompileParams& params);

}  // namespace nvfuser::kir

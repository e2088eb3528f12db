#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/type.h"

namespace nvfuser {

/// The sizes of a kernel's grid and blocks. Each may be unset.
class LaunchParams {
 public:
  static constexpr int64_t UNINITIALIZED_VAL = -1;

  LaunchParams(int64_t gdimx = -1, int64_t gdimy = -1, int64_t gdimz = -1, int64_t bdimx = -1, int64_t bdimy = -1,
               int64_t bdimz = -1);

  /// These take TIDx to BIDz.
  bool hasDim(ParallelType type) const { return getRawVal(type) != UNINITIALIZED_VAL; }
  int64_t getRawVal(ParallelType type) const;
  /// An unset size counts as 1, here and in the accessors below.
  int64_t getDim(ParallelType type) const { return hasDim(type) ? getRawVal(type) : 1; }
  /// Sets a size, or with -1 unsets it.
  void bind(int64_t size, ParallelType type);

  int64_t gdimx() const { return getDim(ParallelType::BIDx); }
  int64_t gdimy() const { return getDim(ParallelType::BIDy); }
  int64_t gdimz() const { return getDim(ParallelType::BIDz); }
  int64_t bdimx() const { return getDim(ParallelType::TIDx); }
  int64_t bdimy() const { return getDim(ParallelType::TIDy); }
  int64_t bdimz() const { return getDim(ParallelType::TIDz); }
  int64_t nBlocks() const { return gdimx() * gdimy() * gdimz(); }
  int64_t nThreads() const { return bdimx() * bdimy() * bdimz(); }

  bool operator==(const LaunchParams& other) const { return sizes_ == other.sizes_; }
  bool operator!=(const LaunchParams& other) const { return !(*this == other); }
  std::string toString() const;

 private:
  /// They are in the order of ParallelType.
  std::array<int64_t, 6> sizes_{};
};

struct CompileParams {
  /// It is Int32 or Int. Without it, kernels use the narrowest type that is enough.
  std::optional<DataType> index_type;
  int64_t maxrregcount = 255;
  /// It is accepted, and has no effect.
  bool enable_magic_zero = true;
  bool enable_ptxas_verbose = false;
  /// The GPU to run on, which the inputs must agree with. Without it, they decide.
  std::optional<int> device = std::nullopt;
  /// These are accepted, and have no effect: kernels include no headers.
  std::vector<std::string> include_paths = {};

  bool operator==(const CompileParams& other) const;
  bool operator!=(const CompileParams& other) const { return !(*this == other); }
  std::string toString() const;
};

}  // namespace nvfuser

#pragma once

#include "compiler/outline.h"
#include "kernel/cuda_printer.h"
#include "support/lru_cache.h"

namespace nvfuser {

/// Prints planned kernels. Each lowering is recorded, with its loop passes and its printing, and is replayed for other
/// sizes under which it would decide everything alike. Threads may share it.
class LoweringCache {
 public:
  /// Runs the loop passes and the printer. It must be the same function of the kernel on every call.
  using Print = std::function<kir::PrintedKernel(kir::Kernel)>;

  kir::PrintedKernel printed(const Graph& graph, const Plan& plan, const Print& print);

 private:
  struct Recorded {
    Trace trace;
    /// Its tensors are places in the outline's nodes, and it has no grid.
    kir::PrintedKernel kernel;
  };
  /// The newest comes first.
  using Variants = std::vector<std::shared_ptr<const Recorded>>;

  struct FormHash {
    size_t operator()(const Outline::Form& form) const;
  };

  static constexpr size_t kFormsKept = 512;
  static constexpr size_t kVariantsKept = 8;

  kir::PrintedKernel replayed_or_recorded(const Outline& outline, const Print& print);

  LruCache<Outline::Form, Variants, FormHash> forms_{kFormsKept};
};

}  // namespace nvfuser

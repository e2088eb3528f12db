#pragma once

#include "ir/fusion.h"

namespace nvfuser {

/// Makes a fusion the one that this thread's op builders add to, until the guard ends. Guards nest.
class FusionGuard {
 public:
  explicit FusionGuard(Fusion* fusion) : previous_(getCurFusion()) { setCurFusion(fusion); }
  ~FusionGuard() { setCurFusion(previous_); }
  FusionGuard(const FusionGuard&) = delete;
  FusionGuard& operator=(const FusionGuard&) = delete;

  static Fusion* getCurFusion();
  static void setCurFusion(Fusion* fusion);

 private:
  Fusion* previous_;
};

/// Makes nodes in the active fusion.
class IrBuilder {
 public:
  template <class T, class... Args>
  static T* create(Args&&... args) {
    return activeFusion().create<T>(std::forward<Args>(args)...);
  }

  static Fusion& activeFusion();
};

}  // namespace nvfuser

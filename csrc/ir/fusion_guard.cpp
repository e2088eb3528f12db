#include "ir/fusion_guard.h"

#include "support/require.h"

namespace nvfuser {
namespace {

thread_local Fusion* active_fusion = nullptr;

}  // namespace

Fusion* FusionGuard::getCurFusion() { return active_fusion; }

void FusionGuard::setCurFusion(Fusion* fusion) { active_fusion = fusion; }

Fusion& IrBuilder::activeFusion() {
  NVF_REQUIRE(active_fusion,
              "no fusion is being defined on this thread: build ops inside `with FusionDefinition()`, or in C++ "
              "under a FusionGuard");
  return *active_fusion;
}

}  // namespace nvfuser

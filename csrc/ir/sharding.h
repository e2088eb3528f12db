#pragma once

#include <algorithm>

#include "ir/fusion.h"

namespace nvfuser {

inline bool isOnMesh(const IterDomain* axis) {
  return ParallelType::DIDx <= axis->getParallelType() && axis->getParallelType() <= ParallelType::DIDz;
}

inline bool isOnStreams(const IterDomain* axis) { return axis->getParallelType() == ParallelType::Stream; }

/// The core refuses such a fusion. Python makes ordinary fusions of it, with collectives between them.
inline bool isSharded(const Fusion& fusion) {
  return std::ranges::any_of(fusion.tensors(), [](const TensorView* tensor) {
    return std::ranges::any_of(tensor->getLoopDomain(), isOnMesh);
  });
}

}  // namespace nvfuser

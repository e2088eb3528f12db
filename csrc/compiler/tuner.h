#pragma once

#include "compiler/loading.h"

namespace nvfuser {

/// A loaded draft with the choices that were measured to be quickest. What no record has yet is timed now, on the
/// stream. Where that cannot be done, the planner's choices stay, and nothing is recorded.
Draft tuned_draft(const Loader& loader, const Options& options, Stream stream);

}  // namespace nvfuser

#pragma once

namespace nvfuser {

/// Whether work on this stream of the active GPU is being recorded into a CUDA graph.
bool is_capturing(void* stream);

}  // namespace nvfuser

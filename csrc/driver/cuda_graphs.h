#pragma once

// Each of these needs its GPU to be active.

#include <functional>

namespace nvfuser {

/// Launches a CUDA graph on a stream.
using GraphLauncher = std::function<void(void* stream)>;

/// A stream that nothing else uses, and that the default stream does not wait for. It is never destroyed.
void* new_stream();

/// Records what `work` launches on the stream, and runs none of it. The result is empty if the driver refuses.
GraphLauncher capture_graph(void* stream, const std::function<void()>& work);

}  // namespace nvfuser

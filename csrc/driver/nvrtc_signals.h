#pragma once

namespace nvfuser {

/// In its first compile NVRTC takes over SIGINT and SIGTERM, with a handler that calls exit, and afterwards restores
/// the process's handlers without their flags. No option stops that, so its calls of `signal` are sent elsewhere.
/// This patches the library's import table, and so holds for every user of it in the process.
void keep_from_signals(void* library);

}  // namespace nvfuser

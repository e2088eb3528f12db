#pragma once

namespace nvfuser {

/// From now on this thread keeps the small blocks that the core frees, up to a limit, for the core to use again.
/// Planning makes thousands, and would otherwise spend a third of its time in malloc and free.
void recycle_small_blocks();

}  // namespace nvfuser

#include "support/stats.h"

namespace nvfuser {

Stats& stats() {
  static Stats counts;
  return counts;
}

}  // namespace nvfuser

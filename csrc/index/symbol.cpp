#include "index/symbol.h"

#include <charconv>
#include <limits>

namespace nvfuser {

Symbol Symbol::coordinate(size_t axis, char prefix) {
  NVF_ENSURE(axis <= std::numeric_limits<int16_t>::max());
  Symbol symbol;
  char* const first = symbol.text_.data();
  *first = prefix;
  symbol.size_ = static_cast<uint8_t>(std::to_chars(first + 1, first + symbol.text_.size(), axis).ptr - first);
  symbol.axis_ = static_cast<int16_t>(axis);
  return symbol;
}

}  // namespace nvfuser

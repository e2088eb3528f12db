// The linker sends the core's own calls of operator new and sized delete here. Every block still comes from the
// process's operator new and is reused only at the same size, so any code may free it.

#include "compiler/recycling.h"

#include <array>
#include <cstddef>
#include <new>
#include <utility>

namespace nvfuser {
namespace {

constexpr size_t kLargestBlock = 2048;
constexpr size_t kMostBytesKept = size_t{1} << 20;

struct Block {
  Block* next;
};

struct Shelves {
  size_t room = 0;
  std::array<Block*, kLargestBlock / sizeof(Block) + 1> by_size{};
};

constinit thread_local Shelves shelves;

bool has_shelf(size_t bytes) { return bytes % sizeof(Block) == 0 && bytes != 0 && bytes <= kLargestBlock; }

void empty_shelves(size_t room) {
  shelves.room = room;
  for (Block*& first : shelves.by_size) {
    while (Block* block = first) {
      first = block->next;
      ::operator delete(block);
    }
  }
}

struct Keeper {
  Keeper() { shelves.room = kMostBytesKept; }
  ~Keeper() { empty_shelves(0); }

  unsigned plans = 0;
};

}  // namespace

void recycle_small_blocks() {
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // which must see every block freed
  thread_local Keeper keeper;
  // Sizes that the core frees but does not ask for, such as strings', would in the end take all the room.
  if (++keeper.plans % 1024 == 0 && shelves.room < kMostBytesKept / 4) empty_shelves(kMostBytesKept);
#endif
}

void* process_new(size_t bytes) __asm__("__real__Znwm");
void process_delete(void* block, size_t bytes) noexcept __asm__("__real__ZdlPvm");
[[gnu::visibility("hidden")]] void* core_new(size_t bytes) __asm__("__wrap__Znwm");
[[gnu::visibility("hidden")]] void core_delete(void* block, size_t bytes) noexcept __asm__("__wrap__ZdlPvm");

void* core_new(size_t bytes) {
  if (!has_shelf(bytes)) return process_new(bytes);
  Shelves& own = shelves;
  Block*& first = own.by_size[bytes / sizeof(Block)];
  if (!first) return process_new(bytes);
  own.room += bytes;
  return std::exchange(first, first->next);
}

void core_delete(void* block, size_t bytes) noexcept {
  Shelves& own = shelves;
  if (!block || !has_shelf(bytes) || bytes > own.room) return process_delete(block, bytes);
  own.room -= bytes;
  Block*& first = own.by_size[bytes / sizeof(Block)];
  first = new (block) Block{first};
}

}  // namespace nvfuser

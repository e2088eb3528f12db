#include "emulator/fiber.h"

#include <cstdlib>

// Present when their sanitizer is, even if it was only preloaded.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** saved, const void* stack, size_t bytes);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* saved, const void** old_stack, size_t* old_bytes);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* start, size_t bytes);
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_destroy_fiber(void* fiber);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
}
// NOLINTEND(bugprone-reserved-identifier)

#ifdef __x86_64__
// swapcontext makes a system call for the signal mask, and is ten times slower.
extern "C" void nvfuser_switch_stack(void** save, void* load);
asm(R"(
  .pushsection .text
  .type nvfuser_switch_stack, @function
nvfuser_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#endif

namespace nvfuser::emulator {

void Fiber::prepare(char* stack, size_t bytes, void (*entry)()) {
  stack_ = stack;
  stack_bytes_ = bytes;
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(stack, bytes);
  if (__tsan_create_fiber) own_history_ = {history_ = __tsan_create_fiber(0), __tsan_destroy_fiber};
#ifdef __x86_64__
  constexpr int kSavedRegisters = 6;
  auto* top = reinterpret_cast<void**>(stack + bytes);
  top[-1] = nullptr;  // where a call to `entry` would have left its return address
  top[-2] = reinterpret_cast<void*>(entry);
  stack_pointer_ = static_cast<void*>(top - 2 - kSavedRegisters);
#else
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack;
  context_.uc_stack.ss_size = bytes;
  makecontext(&context_, entry, 0);
#endif
}

void Fiber::jump(Fiber& other) {
  if (__tsan_switch_to_fiber) {
    history_ = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(other.history_, 0);
  }
#ifdef __x86_64__
  nvfuser_switch_stack(&stack_pointer_, other.stack_pointer_);
#else
  swapcontext(&context_, &other.context_);
#endif
}

void Fiber::begin(Fiber& origin) {
  if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(nullptr, &origin.stack_, &origin.stack_bytes_);
}

void Fiber::switch_to(Fiber& other) {
  void* saved = nullptr;
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(&saved, other.stack_, other.stack_bytes_);
  jump(other);
  if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

void Fiber::exit_to(Fiber& other) {
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(nullptr, other.stack_, other.stack_bytes_);
  jump(other);
  std::abort();
}

}  // namespace nvfuser::emulator

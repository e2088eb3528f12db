#pragma once

#include <cstddef>
#include <memory>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace nvfuser::emulator {

/// A place where execution was left and can go on. A default one stands for the thread's own stack.
class Fiber {
 public:
  /// The first switch to it will call `entry` on this stack. `entry` must call `begin`, and never return.
  void prepare(char* stack, size_t bytes, void (*entry)());
  /// `origin` is the fiber that switched here.
  static void begin(Fiber& origin);
  /// Returns when some fiber switches back.
  void switch_to(Fiber& other);
  /// Switches away for good.
  [[noreturn]] void exit_to(Fiber& other);

 private:
  void jump(Fiber& other);

#ifdef __x86_64__
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_{};
#endif
  // AddressSanitizer needs these.
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  // ThreadSanitizer needs this.
  void* history_ = nullptr;
  std::unique_ptr<void, void (*)(void*)> own_history_{nullptr, nullptr};
};

}  // namespace nvfuser::emulator

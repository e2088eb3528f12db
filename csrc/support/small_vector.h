#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>

namespace nvfuser {

/// A vector that allocates only when it has more than N elements. It has just the members that its users need.
template <class T, uint32_t N>
class SmallVector {
 public:
  SmallVector() {}  // NOLINT(modernize-use-equals-default): the union would make that one deleted
  // Most are empty, and these tests are small enough to be inlined.
  SmallVector(const SmallVector& other) {
    if (!other.empty()) append(other);
  }
  SmallVector(SmallVector&& other) noexcept {
    if (!other.empty()) take(other);
  }
  ~SmallVector() {
    if (!empty() || !is_inline()) release();
  }

  SmallVector& operator=(const SmallVector& other) {
    if (this == &other) return *this;
    clear();
    append(other);
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    if (this == &other) return *this;
    release();
    take(other);
    return *this;
  }

  T* begin() { return is_inline() ? inline_ : heap_; }
  const T* begin() const { return is_inline() ? inline_ : heap_; }
  T* end() { return begin() + size_; }
  const T* end() const { return begin() + size_; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const T& operator[](size_t position) const { return begin()[position]; }

  void push_back(T value) {
    if (size_ == capacity_) grow_to(2 * capacity_);
    std::construct_at(end(), std::move(value));
    ++size_;
  }
  void erase(T* first, T* last) {
    T* const kept_end = std::move(last, end(), first);
    std::destroy(kept_end, end());
    size_ = static_cast<uint32_t>(kept_end - begin());
  }
  void clear() { erase(begin(), end()); }

 private:
  bool is_inline() const { return capacity_ == N; }

  void append(const SmallVector& other) {
    if (other.size_ > capacity_) grow_to(other.size_);
    T* const elements = begin();
    for (const T& each : other) std::construct_at(elements + size_++, each);
  }

  /// This one must hold nothing.
  void take(SmallVector& other) {
    size_ = std::exchange(other.size_, 0);
    capacity_ = std::exchange(other.capacity_, N);
    if (is_inline()) {
      std::uninitialized_move_n(other.inline_, size_, inline_);
      std::destroy_n(other.inline_, size_);
    } else {
      heap_ = other.heap_;
    }
  }

  void release() {
    std::destroy(begin(), end());
    if (!is_inline()) std::allocator<T>().deallocate(heap_, capacity_);
  }

  void grow_to(uint32_t capacity) {
    T* const larger = std::allocator<T>().allocate(capacity);
    std::uninitialized_move(begin(), end(), larger);
    release();
    heap_ = larger;
    capacity_ = capacity;
  }

  union {
    T inline_[N];
    T* heap_;
  };
  uint32_t size_ = 0;
  uint32_t capacity_ = N;
};

}  // namespace nvfuser

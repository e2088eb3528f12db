#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

namespace nvfuser {

/// A thread-safe map that forgets its least recently used entry when it is full.
template <class Key, class Value, class Hash = std::hash<Key>>
class LruCache {
 public:
  using Pointer = std::shared_ptr<const Value>;

  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  Pointer find(const Key& key) {
    const std::scoped_lock lock(mutex_);
    if (!by_age_.empty() && *by_age_.front().key == key) return by_age_.front().value;
    const auto found = places_.find(key);
    if (found == places_.end()) return nullptr;
    by_age_.splice(by_age_.begin(), by_age_, found->second);
    return found->second->value;
  }

  /// It works as find does, but does not count as a use.
  Pointer peek(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = places_.find(key);
    return found == places_.end() ? nullptr : found->second->value;
  }

  Pointer most_recent() {
    const std::scoped_lock lock(mutex_);
    return by_age_.empty() ? nullptr : by_age_.front().value;
  }

  /// Returns what the cache now holds for the key, which another thread may have put there first.
  Pointer insert(Key key, Pointer value) {
    const std::scoped_lock lock(mutex_);
    const auto [place, is_new] = places_.try_emplace(std::move(key));
    if (!is_new) return place->second->value;
    place->second = by_age_.insert(by_age_.begin(), {&place->first, value});
    if (by_age_.size() > capacity_) {
      places_.erase(places_.find(*by_age_.back().key));
      by_age_.pop_back();
    }
    return value;
  }

  /// It works as insert does, but replaces what was there.
  void assign(Key key, Pointer value) {
    {
      const std::scoped_lock lock(mutex_);
      if (const auto found = places_.find(key); found != places_.end()) {
        found->second->value = std::move(value);
        return;
      }
    }
    insert(std::move(key), std::move(value));
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    places_.clear();
    by_age_.clear();
  }

 private:
  struct Entry {
    const Key* key;
    Pointer value;
  };

  size_t capacity_;
  std::mutex mutex_;
  std::list<Entry> by_age_;
  std::unordered_map<Key, typename std::list<Entry>::iterator, Hash> places_;
};

}  // namespace nvfuser

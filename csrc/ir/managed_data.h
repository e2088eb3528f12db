#pragma once

#include <any>
#include <functional>
#include <map>

#include "ir/cloner.h"

namespace nvfuser {

/// The part of a Fusion that keeps a user's values, by index or by key, and carries them into copies.
class ManagedData {
 public:
  using CloneFn = std::function<std::any(IrCloner&, std::any)>;

  /// Returns its index. Without a function of its own, data is copied by IrCloner::clone.
  size_t manage(std::any data, CloneFn clone);
  template <class T>
  size_t manage(T data) {
    return manage(std::any(std::move(data)), CloneFn(cloneAs<T>));
  }
  /// Replaces what the key had.
  void manage(std::string key, std::any data, CloneFn clone);
  template <class T, class = std::enable_if_t<!std::is_convertible_v<T, CloneFn>>>
  void manage(std::string key, T data) {
    manage(std::move(key), std::any(std::move(data)), CloneFn(cloneAs<T>));
  }

  /// An index or a key.
  class Name {
   public:
    template <class Integer, class = std::enable_if_t<std::is_integral_v<Integer>>>
    Name(Integer index) : name_(static_cast<size_t>(index)) {}
    Name(std::string key) : name_(std::move(key)) {}
    Name(const char* key) : name_(std::string(key)) {}

   private:
    friend class ManagedData;
    std::variant<size_t, std::string> name_;
  };

  /// Refuses a name that has no data, or has data of another type.
  template <class T>
  const T& getManaged(const Name& name) const {
    const T* data = std::any_cast<T>(find(name));
    if (!data) refuse(name);
    return *data;
  }
  template <class T>
  T& getManaged(const Name& name) {
    return const_cast<T&>(std::as_const(*this).template getManaged<T>(name));
  }
  /// Returns nothing where getManaged would refuse.
  template <class T>
  std::optional<T> getManagedSafe(const Name& name) const {
    const T* data = std::any_cast<T>(find(name));
    return data ? std::optional<T>(*data) : std::nullopt;
  }
  bool hasManaged(const Name& name) const { return find(name) != nullptr; }
  /// Other indices stay as they are, and this one is not given out again.
  void stopManaging(const Name& name) { entries_.erase(name.name_); }

 protected:
  void copyManaged(const ManagedData& from, IrCloner& cloner);
  void swapManaged(ManagedData& other) noexcept;

 private:
  template <class T>
  static std::any cloneAs(IrCloner& cloner, const std::any& data) {
    if constexpr (std::is_same_v<T, std::any>) {
      return cloner.clone(data);
    } else {
      return T(cloner.clone(std::any_cast<const T&>(data)));
    }
  }
  void store(const Name& name, std::any data, CloneFn clone);
  const std::any* find(const Name& name) const;
  [[noreturn]] void refuse(const Name& name) const;

  struct Entry {
    std::any data;
    CloneFn clone;
  };
  std::map<std::variant<size_t, std::string>, Entry> entries_;
  size_t next_index_ = 0;
};

}  // namespace nvfuser

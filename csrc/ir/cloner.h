#pragma once

#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <utility>

#include "ir/nodes.h"

namespace nvfuser {
namespace detail {

template <class T, class = void>
inline constexpr bool kIsTuple = false;
template <class T>
inline constexpr bool kIsTuple<T, std::void_t<decltype(std::tuple_size<T>::value)>> = true;

template <class T>
inline constexpr bool kIsOptional = false;
template <class T>
inline constexpr bool kIsOptional<std::optional<T>> = true;

template <class T, class = void>
inline constexpr bool kIsContainer = false;
template <class T>
inline constexpr bool kIsContainer<
    T, std::void_t<decltype(std::declval<T&>().insert(std::declval<T&>().end(), *std::declval<const T&>().begin()))>> =
    true;

}  // namespace detail

/// Maps the nodes of a fusion to those of its copy.
class IrCloner {
 public:
  /// Null for null, and for a node that had been removed.
  template <class T, class = std::enable_if_t<std::is_base_of_v<Statement, T>>>
  T* clone(const T* node) const {
    return static_cast<T*>(copyOf(node));
  }

  /// Looks for nodes in standard containers, pairs, tuples and optionals, at any depth. The rest is copied.
  template <class T, class = std::enable_if_t<!std::is_convertible_v<T, const Statement*>>>
  T clone(const T& data) const {
    if constexpr (detail::kIsTuple<T>) {
      return std::apply([this](const auto&... parts) { return T{this->clone(parts)...}; }, data);
    } else if constexpr (detail::kIsOptional<T>) {
      return data ? T(clone(*data)) : data;
    } else if constexpr (detail::kIsContainer<T>) {
      T copies;
      for (const auto& element : data) copies.insert(copies.end(), clone(element));
      return copies;
    } else {
      return data;
    }
  }

 private:
  friend class IrContainer;
  Statement* copyOf(const Statement* node) const;

  std::unordered_map<const Statement*, Statement*> copies_;
};

}  // namespace nvfuser

#pragma once

#include <any>
#include <forward_list>
#include <queue>
#include <stack>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <utility>

#include "ir/disjoint_sets.h"
#include "ir/nodes.h"

namespace nvfuser {
namespace detail {

template <class T, class = void>
inline constexpr bool kIsTuple = false;
template <class T>
inline constexpr bool kIsTuple<T, std::void_t<decltype(std::tuple_size<T>::value)>> = true;

template <class T, template <class...> class Template>
inline constexpr bool kIsA = false;
template <template <class...> class Template, class... Parts>
inline constexpr bool kIsA<Template<Parts...>, Template> = true;

template <class T, class = void>
inline constexpr bool kIsContainer = false;
template <class T>
inline constexpr bool kIsContainer<
    T, std::void_t<decltype(std::declval<T&>().insert(std::declval<T&>().end(), *std::declval<const T&>().begin()))>> =
    true;

/// Whether a pointer to a node is among the template arguments of T, at any depth.
template <class T>
inline constexpr bool kNamesNodes = false;
template <class T>
inline constexpr bool kNamesNodes<T*> = std::is_convertible_v<T*, const Statement*> || kNamesNodes<std::remove_cv_t<T>>;
template <template <class...> class Template, class... Parts>
inline constexpr bool kNamesNodes<Template<Parts...>> = (kNamesNodes<std::remove_cv_t<Parts>> || ...);
template <template <class, auto> class Template, class Element, auto Size>
inline constexpr bool kNamesNodes<Template<Element, Size>> = kNamesNodes<std::remove_cv_t<Element>>;

/// Reaches the protected members of a queue or a stack.
template <class Adaptor>
struct Opened : Adaptor {
  static const auto& elements(const Adaptor& adaptor) { return adaptor.*&Opened::c; }
  static const auto& order(const Adaptor& adaptor) { return adaptor.*&Opened::comp; }
};

}  // namespace detail

/// Maps the nodes of a fusion to those of its copy.
class IrCloner {
 public:
  /// Returns null for null, and for a node that had been removed.
  template <class T, class = std::enable_if_t<std::is_base_of_v<Statement, T>>>
  T* clone(const T* node) const {
    return static_cast<T*>(copyOf(node));
  }

  /// Looks for nodes in standard containers, pairs, tuples, optionals, variants and DisjointSets, at any depth.
  /// Another template of pointers to nodes does not compile. The rest is copied.
  template <class T, class = std::enable_if_t<!std::is_convertible_v<T, const Statement*>>>
  T clone(const T& data) const {
    if constexpr (detail::kIsTuple<T>) {
      return std::apply([this](const auto&... parts) { return T{this->clone(parts)...}; }, data);
    } else if constexpr (detail::kIsA<T, std::optional>) {
      return data ? T(clone(*data)) : data;
    } else if constexpr (std::is_same_v<T, std::any>) {
      return cloneAny(data);
    } else if constexpr (detail::kIsA<T, std::variant>) {
      T copy = data;
      std::visit([this](auto& held) { held = this->clone(held); }, copy);
      return copy;
    } else if constexpr (detail::kIsA<T, std::forward_list>) {
      T copies;
      auto last = copies.before_begin();
      for (const auto& element : data) last = copies.insert_after(last, clone(element));
      return copies;
    } else if constexpr (detail::kIsA<T, std::queue> || detail::kIsA<T, std::stack>) {
      return T(clone(detail::Opened<T>::elements(data)));
    } else if constexpr (detail::kIsA<T, std::priority_queue>) {
      return T(detail::Opened<T>::order(data), clone(detail::Opened<T>::elements(data)));
    } else if constexpr (detail::kIsA<T, DisjointSets>) {
      T copies;
      for (const auto& set : clone(data.disjointSets())) {
        for (const auto& entry : set) copies.mapEntries(set.front(), entry);
      }
      return copies;
    } else if constexpr (detail::kIsContainer<T>) {
      T copies;
      for (const auto& element : data) copies.insert(copies.end(), clone(element));
      return copies;
    } else {
      static_assert(!detail::kNamesNodes<T>, "the nodes in this type cannot be mapped to a copy's: pass a CloneFn");
      return data;
    }
  }

 private:
  friend class IrContainer;
  Statement* copyOf(const Statement* node) const;
  /// Maps a pointer to a node, and refuses a container of them, whose type it cannot know.
  std::any cloneAny(const std::any& data) const;

  std::unordered_map<const Statement*, Statement*> copies_;
};

}  // namespace nvfuser

#pragma once

#include <type_traits>
#include <typeinfo>

#include "support/exceptions.h"

namespace nvfuser {

/// Checked casts to the subclasses of `Base`, which has virtual functions and a `toString`.
template <class Base>
class Castable {
 public:
  template <class T>
  bool isA() const {
    // The first test is several times quicker, and planning makes many.
    if constexpr (std::is_final_v<T>) {
      const Base& object = *self();
      return typeid(object) == typeid(T);
    } else {
      return dynamic_cast<const T*>(self()) != nullptr;
    }
  }
  template <class T>
  const T* as() const {
    if (!isA<T>()) throw Error(self()->toString() + " is not of the class that it was cast to");
    return static_cast<const T*>(self());
  }
  template <class T>
  T* as() {
    return const_cast<T*>(static_cast<const Castable*>(this)->as<T>());
  }

 private:
  friend Base;
  Castable() = default;
  const Base* self() const { return static_cast<const Base*>(this); }
};

}  // namespace nvfuser

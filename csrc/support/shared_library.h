#pragma once

#include <dlfcn.h>

#include "support/require.h"

namespace nvfuser {

/// Points `function` at a symbol of a library that dlopen returned.
template <class Function>
void resolve(void* library, const char* library_name, const char* symbol, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, symbol));
  NVF_REQUIRE(function, "{} has no function {}; it is too old", library_name, symbol);
}

/// Why dlopen last failed on this thread.
inline std::string loader_error() {
  const char* message = dlerror();  // NOLINT(concurrency-mt-unsafe): per thread in glibc and musl
  return message ? message : "no reason given";
}

}  // namespace nvfuser

#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "support/exceptions.h"

namespace nvfuser {

[[noreturn]] void throw_error(fmt::string_view format, fmt::format_args args);
[[noreturn]] void throw_internal_error(const char* condition, const char* file, int line);

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw_error(format.get(), fmt::make_format_args(args...));
}

}  // namespace nvfuser

/// Refuses bad input. It is a macro, so that the message costs nothing while the condition holds.
#define NVF_REQUIRE(condition, ...) ((condition) ? void() : ::nvfuser::fail(__VA_ARGS__))

/// States an invariant of our own.
#define NVF_ENSURE(...) ((__VA_ARGS__) ? void() : ::nvfuser::throw_internal_error(#__VA_ARGS__, __FILE__, __LINE__))

#define NVF_UNREACHABLE() ::nvfuser::throw_internal_error("unreachable", __FILE__, __LINE__)

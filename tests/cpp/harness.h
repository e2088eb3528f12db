#pragma once

// pip offers no C++ test framework, and the build must work from what pip installs.

#include <functional>
#include <string>

namespace nvfuser::testing {

bool add_test(const char* name, void (*body)());
/// Ends the running test.
[[noreturn]] void fail_test(const char* file, int line, const std::string& message);
/// The message of the nvfuser::Error that `action` throws, or "no error".
std::string error_of(const std::function<void()>& action);

template <class T>
std::string shown(const T& value) {
  if constexpr (requires { value.to_string(); }) {
    return value.to_string();
  } else if constexpr (requires { std::string(value); }) {
    return std::string(value);
  } else {
    return std::to_string(value);
  }
}

template <class Actual, class Expected>
void check_equal(const char* file, int line, const Actual& actual, const Expected& expected) {
  if (!(actual == expected)) fail_test(file, line, "expected " + shown(expected) + ", but got " + shown(actual));
}

void check_contains(const char* file, int line, const std::string& text, const std::string& part);

/// Whether an invariant of ours stops the action.
bool throws_internal_error(const std::function<void()>& action);

}  // namespace nvfuser::testing

#define TEST(name)                                                                            \
  void name();                                                                                \
  [[maybe_unused]] const bool name##_is_added = ::nvfuser::testing::add_test(#name, &(name)); \
  void name()

/// The message is evaluated only on failure.
#define CHECK_THAT(condition, message) \
  ((condition) ? void() : ::nvfuser::testing::fail_test(__FILE__, __LINE__, message))
#define CHECK(...) CHECK_THAT((__VA_ARGS__), #__VA_ARGS__)
#define CHECK_EQ(...) ::nvfuser::testing::check_equal(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK_CONTAINS(...) ::nvfuser::testing::check_contains(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK_ERROR(statement, part) CHECK_CONTAINS(::nvfuser::testing::error_of([&] { statement; }), part)

#pragma once

#include <sstream>
#include <stdexcept>

namespace nvfuser {

/// Something is wrong with the caller's definition, arguments or machine.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An invariant of the compiler is broken.
class InternalError : public Error {
 public:
  using Error::Error;
};

namespace detail {

template <class Thrown, class... Parts>
[[noreturn]] void failCheck(const char* condition, const char* file, int line, const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  text << (text.tellp() > 0 ? " (" : "(") << '`' << condition << "` is false at " << file << ':' << line << ')';
  throw Thrown(text.str());
}

}  // namespace detail
}  // namespace nvfuser

// The callers' last "" lets a check have no message in C++17.
#define NVF_DETAIL_CHECK(Thrown, condition, ...) \
  ((condition) ? void() : ::nvfuser::detail::failCheck<Thrown>(#condition, __FILE__, __LINE__, __VA_ARGS__))

/// For users: NVF_CHECK(condition, parts...) throws Error, with the parts streamed into its message.
/// They are evaluated only then.
#define NVF_CHECK(...) NVF_DETAIL_CHECK(::nvfuser::Error, __VA_ARGS__, "")
/// It does the same for the user's own invariants, and throws InternalError.
#define NVF_ERROR(...) NVF_DETAIL_CHECK(::nvfuser::InternalError, __VA_ARGS__, "")

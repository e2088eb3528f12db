#pragma once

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

}  // namespace nvfuser

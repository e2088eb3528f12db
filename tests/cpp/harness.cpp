#include "harness.h"

#include <cstdio>
#include <string_view>
#include <vector>

#include "support/exceptions.h"

namespace nvfuser::testing {
namespace {

struct Test {
  std::string_view name;
  void (*body)();
};

std::vector<Test>& tests() {
  static std::vector<Test> all;
  return all;
}

}  // namespace

bool add_test(const char* name, void (*body)()) {
  tests().push_back({name, body});
  return true;
}

void fail_test(const char* file, int line, const std::string& message) {
  throw std::logic_error(std::string(file) + ":" + std::to_string(line) + ": " + message);
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

bool throws_internal_error(const std::function<void()>& action) {
  try {
    action();
  } catch (const InternalError&) {
    return true;
  }
  return false;
}

void check_contains(const char* file, int line, const std::string& text, const std::string& part) {
  if (text.find(part) == std::string::npos) fail_test(file, line, "expected '" + part + "' in: " + text);
}

}  // namespace nvfuser::testing

/// Runs every test, or those whose names contain the argument.
int main(int count, char** arguments) {
  setenv("NVFUSER_VERIFY", "1", 1);  // NOLINT(concurrency-mt-unsafe): no other thread runs yet
  int passed = 0;
  int failed = 0;
  for (const auto& [name, body] : nvfuser::testing::tests()) {
    if (count > 1 && name.find(arguments[1]) == std::string_view::npos) continue;
    try {
      body();
      ++passed;
    } catch (const std::exception& error) {
      std::fprintf(stderr, "FAILED %s\n  %s\n", std::string(name).c_str(), error.what());
      ++failed;
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0 || passed == 0 ? 1 : 0;
}

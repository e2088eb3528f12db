#pragma once

// This gets binaries for sources, in a process that may be interrupted, fork or exit meanwhile.

#include "driver/disk_cache.h"
#include "driver/host.h"

#include "support/exceptions.h"

namespace nvfuser {

/// The compiler refused a kernel. The message has its own, and the source.
class CompileError : public Error {
 public:
  using Error::Error;
};

/// A kernel is needed that was not built beforehand, and compiling is switched off or impossible.
class MissingKernel : public Error {
 public:
  using Error::Error;
};

struct Source {
  std::string name;
  std::string text;
};

enum class DebugInfo : uint8_t {
  None,
  /// The same code, which a profiler or a sanitizer can trace to its source.
  Lines,
  /// Unoptimised code, for a debugger.
  Full,
};

/// Whether nobody wants a result any more. Once true, it stays so.
using IsAbandoned = std::function<bool()>;

struct Compiler {
  /// One line with what its binaries run on, and all that decides what they compute besides their source. It must not
  /// need the compiler. If it is empty, binaries bypass the caches.
  std::function<std::string()> toolchain;
  /// It may outlive the call that asked for it, so it must borrow nothing.
  std::function<Binary(const Source&, const IsAbandoned&)> compile;
  /// Its own version. It throws if the compiler is not installed.
  std::function<std::string()> release = [] { return std::string(); };
  /// Every version whose binaries can run here, newest first.
  std::function<std::vector<std::string>()> runnable_releases = [] { return std::vector<std::string>(1); };

  /// The result is empty if it may compile.
  std::string why_unavailable() const;
};

/// Each binary comes from a pack or from disk, or else is compiled on other threads. If the host throws while it waits,
/// they are abandoned.
std::vector<Binary> binaries_for(const Compiler& compiler, std::vector<Source> sources, Host& host);
/// Whether `binaries_for` would not have to compile it.
bool is_built(const Compiler& compiler, const std::string& source);

/// Waits for the kernels in hand and holds back the rest, so that a fork inherits no lock of a compiler's or the
/// cache's.
void pause_compiling();
void resume_compiling();
/// Abandons every compile, now and later, and waits for them: a compiler must not run while the process destroys it.
void stop_compiling();

}  // namespace nvfuser

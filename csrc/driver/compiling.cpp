#include "driver/compiling.h"

#include <algorithm>
#include <condition_variable>
#include <future>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "driver/kernel_packs.h"
#include "driver/missing_kernels.h"
#include "driver/trusted_files.h"
#include "support/environment.h"
#include "support/require.h"
#include "support/stats.h"

namespace nvfuser {
namespace {

constinit std::mutex entrance;
constinit std::atomic<int> busy_threads = 0;
constinit std::atomic<bool> is_stopped = false;

/// While one lives, pause_compiling waits.
class Busy {
 public:
  Busy() {
    const std::scoped_lock lock(entrance);
    NVF_REQUIRE(!is_stopped, "no kernel can be compiled, because the process is exiting");
    ++busy_threads;
  }
  Busy(const Busy&) = delete;
  Busy& operator=(const Busy&) = delete;
  ~Busy() {
    if (--busy_threads == 0) busy_threads.notify_all();
  }
};

/// While one lives, no other thread compiles this source. There are never more than cores, however many callers wait.
/// Only a busy thread may make one, so that none is left at a fork.
class Turn {
 public:
  explicit Turn(std::string_view source) : source_(source) {
    std::unique_lock lock(state().mutex);
    state().ended.wait(lock, [&] {
      return state().sources.size() < std::max(std::thread::hardware_concurrency(), 1U) &&
             state().sources.insert(source).second;
    });
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    const std::scoped_lock lock(state().mutex);
    state().sources.erase(source_);
    state().ended.notify_all();
  }

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable ended;
    std::set<std::string_view> sources;
  };

  static State& state() {
    static auto* const kept = new State;  // detached threads may outlive static objects
    return *kept;
  }

  std::string_view source_;
};

std::string key_of(std::string_view release, std::string_view toolchain, std::string_view source) {
  return fmt::format("{}\n{}\n{}", release, toolchain, source);
}

struct Found {
  std::string key;
  Binary binary;
};

/// Any release's binary is right. But a user who updates the compiler expects new ones, so the cache folder gives those
/// of another release only where there is no compiler. A pack's are taken without even loading that.
std::optional<Found> find_binary(const Compiler& compiler, const std::string& toolchain, const std::string& source) {
  if (toolchain.empty()) return std::nullopt;
  for (const auto& pack : loaded_packs()) {
    for (const std::string& release : compiler.runnable_releases()) {
      std::string key = key_of(release, toolchain, source);
      const auto entry = pack->entries.find(entry_name(key, kKernelExtension));
      if (std::optional<Binary> binary = entry == pack->entries.end() ? std::nullopt : binary_in(entry->second, key))
        return Found{std::move(key), std::move(*binary)};
    }
  }
  for (const std::string& release :
       compiler.why_unavailable().empty() ? std::vector{compiler.release()} : compiler.runnable_releases()) {
    std::string key = key_of(release, toolchain, source);
    if (std::optional<Binary> binary = read_cached(key)) return Found{std::move(key), std::move(*binary)};
  }
  return std::nullopt;
}

/// What a caller shares with the threads that compile for it.
struct Batch {
  Compiler compiler;
  std::vector<Source> sources;
  std::string toolchain;
  std::vector<Binary> binaries;
  std::vector<size_t> missing;
  std::atomic<size_t> next = 0;
  std::atomic<size_t> done = 0;
  std::atomic<bool> is_abandoned = false;
  std::atomic<bool> was_not_written = false;

  std::mutex mutex;
  std::condition_variable finished;
  size_t working = 0;
  std::exception_ptr failure;

  bool read(size_t i) {
    std::optional<Found> found = find_binary(compiler, toolchain, sources[i].text);
    if (!found) return false;
    ++stats().disk_cache_hits;
    note_used(kernel_entry(found->key, found->binary));
    binaries[i] = std::move(found->binary);
    return true;
  }

  void read_disk() {
    const Busy busy;
    toolchain = compiler.toolchain();
    binaries.resize(sources.size());
    for (size_t i = 0; i < sources.size(); ++i) {
      if (!read(i)) missing.push_back(i);
    }
    if (!missing.empty()) require_compiler();
  }

  void require_compiler() const {
    const std::string obstacle = compiler.why_unavailable();
    if (obstacle.empty()) return;
    const Source& first = sources[missing[0]];
    throw MissingKernel(
        fmt::format("the kernel {}{} was not built beforehand, and cannot be compiled: {}.\n{}", first.name,
                    toolchain.starts_with("sm_") ? " for " + toolchain.substr(0, toolchain.find(' ')) : "", obstacle,
                    why_missing(first, toolchain, compiler.runnable_releases())));
  }

  void keep(size_t i) {
    const std::string key = key_of(compiler.release(), toolchain, sources[i].text);
    note_used(kernel_entry(key, binaries[i]));
    if (!write_cached(key, binaries[i])) was_not_written = true;
  }

  void compile(size_t i) {
    const double start = Period::now();
    // NVRTC takes a lock as a thread that used it ends, so that thread must end before a fork may go ahead.
    binaries[i] = std::async(std::launch::async, [&] {
                    return compiler.compile(sources[i], [this] { return is_abandoned || is_stopped; });
                  }).get();
    binaries[i].compiling = {start, Period::now()};
    if (!toolchain.empty()) keep(i);
  }

  void work() {
    try {
      for (size_t taken = next++; taken < missing.size() && !is_abandoned; taken = next++) {
        const Busy busy;
        const size_t i = missing[taken];
        const Turn turn(sources[i].text);
        // Another thread may have compiled it meanwhile.
        if (!is_abandoned && !read(i)) compile(i);
        ++done;
      }
    } catch (...) {
      const std::scoped_lock lock(mutex);
      if (!failure) failure = std::current_exception();
      is_abandoned = true;
    }
    const std::scoped_lock lock(mutex);
    --working;
    finished.notify_one();
  }

  bool finishes_soon() {
    std::unique_lock lock(mutex);
    return finished.wait_for(lock, std::chrono::milliseconds(50), [&] { return working == 0; });
  }
};

void log_outcome(const Batch& batch, Host& host) {
  for (const size_t i : batch.missing) {
    const auto [start, end] = batch.binaries[i].compiling;
    if (end > start)
      host.log(LogLevel::Info, fmt::format("compiled {} in {:.2f} s", batch.sources[i].name, end - start));
  }
  static std::atomic_flag has_warned;
  if (!batch.was_not_written || has_warned.test_and_set()) return;
  const std::string unread = why_not_read(cache_directory());
  host.log(LogLevel::Warning,
           fmt::format("cannot write to {}, so each process will compile its kernels afresh; set NVFUSER_CACHE_DIR{}",
                       cache_directory().string(), unread.empty() ? "" : ". Nor is it read: " + unread));
}

}  // namespace

std::string Compiler::why_unavailable() const {
  if (environment_lists("NVFUSER_DISABLE", "compile")) return "NVFUSER_DISABLE has `compile`";
  try {
    release();
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

bool is_built(const Compiler& compiler, const std::string& source) {
  return find_binary(compiler, compiler.toolchain(), source).has_value();
}

std::vector<Binary> binaries_for(const Compiler& compiler, std::vector<Source> sources, Host& host) {
  const auto batch = std::make_shared<Batch>();
  batch->compiler = compiler;
  batch->sources = std::move(sources);
  host.while_unlocked([&] { batch->read_disk(); });
  if (batch->missing.empty()) return std::move(batch->binaries);
  const size_t total = batch->missing.size();
  const size_t threads = std::clamp<size_t>(std::thread::hardware_concurrency(), 1, total);
  batch->working = threads;
  try {
    for (size_t i = 0; i < threads; ++i) std::thread(&Batch::work, batch).detach();
    for (bool is_done = false; !is_done;) {
      host.show_progress(std::min(batch->done.load(), total - 1), total);
      host.while_unlocked([&] { is_done = batch->finishes_soon(); });
    }
  } catch (...) {
    batch->is_abandoned = true;
    host.show_progress(total, total);
    throw;
  }
  host.show_progress(total, total);
  if (batch->failure) std::rethrow_exception(std::exchange(batch->failure, nullptr));
  log_outcome(*batch, host);
  return std::move(batch->binaries);
}

void pause_compiling() {
  entrance.lock();
  while (const int count = busy_threads) busy_threads.wait(count);
}

void resume_compiling() { entrance.unlock(); }

void stop_compiling() {
  is_stopped = true;
  pause_compiling();
  resume_compiling();
}

}  // namespace nvfuser

#include "driver/kernel_packs.h"

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <mutex>

namespace nvfuser {
namespace {

constexpr size_t kMostUsedBytes = 256 << 20;

struct State {
  std::mutex mutex;
  std::vector<std::shared_ptr<const KernelPack>> packs;
  UsedEntries used;
  /// The names of the used entries, oldest first.
  std::deque<std::string> used_names;
  size_t used_bytes = 0;
};

// It is never destroyed, since a thread that compiles may outlive the rest.
State& state() {
  static auto* only = new State();
  return *only;
}

bool can_run(const Target& gpu, const Target& planned) {
  return planned.architecture == gpu.architecture && planned.threads_per_block <= gpu.threads_per_block &&
         planned.registers_per_sm <= gpu.registers_per_sm &&
         planned.shared_bytes_per_block <= gpu.shared_bytes_per_block && planned.cluster_size <= gpu.cluster_size;
}

auto figures_of(const Target& target) {
  return std::tuple(target.architecture, target.sm_count, target.threads_per_sm, target.threads_per_block,
                    target.shared_bytes_per_block, target.cluster_size, target.bytes_per_second);
}

}  // namespace

void add_pack(KernelPack pack) {
  const std::scoped_lock lock(state().mutex);
  std::erase_if(state().packs, [&](const auto& other) { return other->origin == pack.origin; });
  state().packs.push_back(std::make_shared<KernelPack>(std::move(pack)));
}

std::vector<std::shared_ptr<const KernelPack>> loaded_packs() {
  const std::scoped_lock lock(state().mutex);
  return state().packs;
}

Target target_in_packs(const Target& gpu) {
  const auto distance = [&](const Target& other) {
    return std::pair(std::abs(other.sm_count - gpu.sm_count), std::abs(other.bytes_per_second - gpu.bytes_per_second));
  };
  std::optional<Target> nearest;
  for (const auto& pack : loaded_packs()) {
    for (const Target& target : pack->targets) {
      if (can_run(gpu, target) && (!nearest || distance(target) < distance(*nearest))) nearest = target;
    }
  }
  return nearest.value_or(gpu);
}

void note_used(CacheEntry entry) {
  State& all = state();
  const std::scoped_lock lock(all.mutex);
  auto& entries = all.used.pack.entries;
  const auto [place, is_new] = entries.try_emplace(entry.name);
  if (is_new) all.used_names.push_back(std::move(entry.name));
  all.used_bytes += entry.bytes.size() - place->second.size();
  place->second = std::move(entry.bytes);
  for (; all.used_bytes > kMostUsedBytes; all.used_names.pop_front()) {
    all.used_bytes -= entries.extract(all.used_names.front()).mapped().size();
    ++all.used.dropped;
  }
}

void note_used(const Target& target) {
  const std::scoped_lock lock(state().mutex);
  std::vector<Target>& targets = state().used.pack.targets;
  if (std::ranges::count(targets, figures_of(target), figures_of) == 0) targets.push_back(target);
}

UsedEntries used_entries() {
  const std::scoped_lock lock(state().mutex);
  return state().used;
}

void forget_packs() {
  State& all = state();
  const std::scoped_lock lock(all.mutex);
  all.packs.clear();
  all.used = {};
  all.used_names.clear();
  all.used_bytes = 0;
}

}  // namespace nvfuser

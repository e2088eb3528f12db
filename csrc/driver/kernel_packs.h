#pragma once

// A kernel pack takes cache entries from one process to another. This holds the packs that were loaded, and what a new
// one would be made of. Python reads and writes their files.

#include <map>
#include <memory>
#include <vector>

#include "driver/cache_entries.h"
#include "target/target.h"

namespace nvfuser {

struct KernelPack {
  /// Where it came from, for messages.
  std::string origin;
  /// How the software that made it differs from this process's, if it does.
  std::string differences;
  /// The GPUs that its kernels were planned for.
  std::vector<Target> targets;
  /// Each entry's bytes, by its name.
  std::map<std::string, std::string> entries;
};

/// It takes the place of an earlier one of the same origin.
void add_pack(KernelPack pack);
std::vector<std::shared_ptr<const KernelPack>> loaded_packs();

/// What to plan for on this GPU: the nearest of the packs' targets whose kernels it can run, or else itself. The choice
/// of kernels depends on a GPU's SMs and bandwidth, but any kernel is right on any number of SMs.
Target target_in_packs(const Target& gpu);

/// Notes an entry that this process has made or found, or a GPU that it has planned for.
void note_used(CacheEntry entry);
void note_used(const Target& target);

struct UsedEntries {
  KernelPack pack;
  /// How many of the oldest were dropped, to bound memory.
  int64_t dropped = 0;
};
UsedEntries used_entries();

/// Forgets both the packs and what was used.
void forget_packs();

}  // namespace nvfuser

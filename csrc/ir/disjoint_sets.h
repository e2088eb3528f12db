#pragma once

#include <unordered_map>
#include <utility>
#include <vector>

#include "support/exceptions.h"

namespace nvfuser {

/// A partition of entries into sets, which can be joined.
template <class T>
class DisjointSets {
 public:
  /// Gives a new entry a set of its own.
  void initializeSet(const T& entry) {
    if (set_of_.emplace(entry, sets_.size()).second) sets_.push_back({entry});
  }

  /// Joins the sets of two entries, which may be new. Returns whether they were apart.
  bool mapEntries(const T& a, const T& b) {
    initializeSet(a);
    initializeSet(b);
    size_t kept = set_of_.at(a);
    size_t emptied = set_of_.at(b);
    if (kept == emptied) return false;
    if (sets_[kept].size() < sets_[emptied].size()) std::swap(kept, emptied);
    for (const T& entry : std::exchange(sets_[emptied], {})) {
      set_of_[entry] = kept;
      sets_[kept].push_back(entry);
    }
    return true;
  }

  bool mappingExists(const T& entry) const { return set_of_.count(entry) != 0; }
  /// Refuses an entry that is in no set.
  const std::vector<T>& getDisjointSetOf(const T& entry) const {
    if (!mappingExists(entry)) throw Error("DisjointSets: the entry is in none of the sets");
    return sets_[set_of_.at(entry)];
  }
  /// Refuses an entry that is in no set.
  bool strictAreMapped(const T& a, const T& b) const { return &getDisjointSetOf(a) == &getDisjointSetOf(b); }
  bool permissiveAreMapped(const T& a, const T& b) const {
    return mappingExists(a) && mappingExists(b) && strictAreMapped(a, b);
  }

  std::vector<std::vector<T>> disjointSets() const {
    std::vector<std::vector<T>> sets;
    for (const std::vector<T>& set : sets_) {
      if (!set.empty()) sets.push_back(set);
    }
    return sets;
  }
  /// The number of sets.
  size_t size() const { return disjointSets().size(); }

 private:
  /// A set that was joined to another stays behind, empty.
  std::vector<std::vector<T>> sets_;
  std::unordered_map<T, size_t> set_of_;
};

}  // namespace nvfuser

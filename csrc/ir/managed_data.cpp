#include "ir/managed_data.h"

#include "support/require.h"

namespace nvfuser {

size_t ManagedData::manage(std::any data, CloneFn clone) {
  store(next_index_, std::move(data), std::move(clone));
  return next_index_++;
}

void ManagedData::manage(std::string key, std::any data, CloneFn clone) {
  store(std::move(key), std::move(data), std::move(clone));
}

void ManagedData::store(const Name& name, std::any data, CloneFn clone) {
  NVF_REQUIRE(clone, "manage: expected a function that clones the data, but got an empty one");
  entries_[name.name_] = {std::move(data), std::move(clone)};
}

const std::any* ManagedData::find(const Name& name) const {
  const auto found = entries_.find(name.name_);
  return found == entries_.end() ? nullptr : &found->second.data;
}

void ManagedData::refuse(const Name& name) const {
  const std::string* key = std::get_if<std::string>(&name.name_);
  const std::string place = key ? fmt::format("key \"{}\"", *key) : fmt::format("index {}", std::get<0>(name.name_));
  NVF_REQUIRE(hasManaged(name), "getManaged: there is no data at {}", place);
  fail("getManaged: the data at {} is not of the type that was asked for", place);
}

void ManagedData::copyManaged(const ManagedData& from, IrCloner& cloner) {
  for (const auto& [name, entry] : from.entries_) entries_[name] = {entry.clone(cloner, entry.data), entry.clone};
  next_index_ = from.next_index_;
}

void ManagedData::swapManaged(ManagedData& other) noexcept {
  std::swap(entries_, other.entries_);
  std::swap(next_index_, other.next_index_);
}

}  // namespace nvfuser

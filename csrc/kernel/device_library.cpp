#include "kernel/device_library.h"

#include <cctype>
#include <unordered_map>
#include <vector>

namespace nvfuser::kir {
namespace {

constexpr char kLibrary[] = {
#include "device_library.inc"
    0};

/// In the device headers, a line `//: a b` starts the part that defines `a` and `b`.
constexpr std::string_view kMarker = "\n//: ";

template <class Visit>
void for_each_word(std::string_view text, const Visit& visit) {
  const auto is_letter = [](char c) { return c == '_' || std::isalnum(static_cast<unsigned char>(c)) != 0; };
  for (size_t at = 0; at < text.size(); ++at) {
    const size_t start = at;
    while (at < text.size() && is_letter(text[at])) ++at;
    if (at > start) visit(text.substr(start, at - start));
    if (text.substr(at).starts_with("//")) at = std::min(text.find('\n', at), text.size());
  }
}

class Library {
 public:
  explicit Library(std::string_view text) {
    for (size_t at = text.find(kMarker); at != std::string_view::npos;) {
      const size_t names = at + kMarker.size();
      const size_t body = text.find('\n', names);
      at = text.find(kMarker, body);
      for_each_word(text.substr(names, body - names),
                    [&](std::string_view name) { defining_.emplace(name, parts_.size()); });
      parts_.push_back(text.substr(body + 1, at == std::string_view::npos ? at : at - body));
    }
  }

  std::string link(std::string_view kernel) const {
    std::vector<bool> is_used(parts_.size());
    for (std::vector pending = {kernel}; !pending.empty();) {
      const std::string_view user = pending.back();
      pending.pop_back();
      for_each_word(user, [&](std::string_view word) {
        for (auto [at, end] = defining_.equal_range(word); at != end; ++at) {
          if (!is_used[at->second]) pending.push_back(parts_[at->second]);
          is_used[at->second] = true;
        }
      });
    }
    std::string source;
    for (size_t part = 0; part < parts_.size(); ++part) {
      if (is_used[part]) source += parts_[part];
    }
    return source.append(kernel);
  }

 private:
  std::vector<std::string_view> parts_;
  std::unordered_multimap<std::string_view, size_t> defining_;
};

}  // namespace

std::string with_device_library(std::string_view kernel) {
  static const Library library(kLibrary);
  return library.link(kernel);
}

}  // namespace nvfuser::kir

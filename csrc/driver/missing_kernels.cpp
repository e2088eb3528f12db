#include "driver/missing_kernels.h"

#include <algorithm>
#include <set>

#include "driver/kernel_packs.h"
#include "driver/trusted_files.h"
#include "support/counted.h"
#include "support/require.h"

namespace nvfuser {
namespace {

/// Removes the first line from the text, and returns it.
std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

std::string_view first_word(std::string_view text) { return text.substr(0, text.find(' ')); }

/// The kernel without the device functions before it. The result is empty if it has another name.
std::string_view kernel_named(std::string_view source, const std::string& name) {
  const size_t place = source.rfind(fmt::format(" {}(", name));
  return place == std::string_view::npos ? "" : source.substr(source.rfind('\n', place) + 1);
}

size_t common_prefix(std::string_view a, std::string_view b) { return std::ranges::mismatch(a, b).in1 - a.begin(); }

std::string first_difference(std::string_view packed, std::string_view needed) {
  constexpr size_t kMostShown = 160;
  const auto shown = [](std::string_view line) {
    return line.substr(std::min(line.find_first_not_of(' '), line.size()), kMostShown);
  };
  while (!packed.empty() || !needed.empty()) {
    const std::string_view theirs = take_line(packed);
    const std::string_view ours = take_line(needed);
    if (theirs != ours) return fmt::format("has `{}` where this call needs `{}`", shown(theirs), shown(ours));
  }
  return "differs only in the device functions and types before it";
}

std::string why_not_in(const KernelPack& pack, const Source& source, std::string_view toolchain,
                       const std::vector<std::string>& releases) {
  std::set<std::string_view> machines;
  std::vector<std::string_view> namesakes;
  bool has_machine = false;
  for (const auto& [name, bytes] : pack.entries) {
    std::string_view text = name.ends_with(kKernelExtension) ? key_in(bytes) : "";
    if (text.empty()) continue;
    const std::string_view release = take_line(text);
    const std::string_view its_toolchain = take_line(text);
    machines.insert(release.empty() ? "the emulator" : first_word(its_toolchain));
    if (first_word(its_toolchain) != first_word(toolchain)) continue;
    has_machine = true;
    if (std::ranges::count(releases, release) == 0) {
      return fmt::format(
          "was compiled by {}, which is too new for this driver; update that, or build with an older NVRTC", release);
    }
    if (const std::string_view kernel = kernel_named(text, source.name); !kernel.empty()) namesakes.push_back(kernel);
  }
  if (machines.empty()) return "has no kernels";
  if (!has_machine)
    return fmt::format("has kernels only for {}; build it for this GPU too", fmt::join(machines, " and "));
  if (namesakes.empty()) {
    return "has no kernel of this name: its build did not run this code, or traced it to other ops, as another mode, "
           "dtype, autocast or backend of attention would";
  }
  const std::string_view needed = kernel_named(source.text, source.name);
  const std::string_view nearest =
      std::ranges::max(namesakes, {}, [&](std::string_view each) { return common_prefix(each, needed); });
  return fmt::format(
      "has {} of this name, probably for other sizes, strides, dtypes, alignment or switches, so let its build make "
      "this call too; the nearest {}",
      counted(namesakes.size(), "kernel"), first_difference(nearest, needed));
}

}  // namespace

std::string why_missing(const Source& source, std::string_view toolchain, const std::vector<std::string>& releases) {
  if (toolchain.empty()) return "A kernel for a debugger or a profiler is always compiled afresh.";
  std::vector<std::string> lines;
  for (const auto& pack : loaded_packs()) {
    lines.push_back(fmt::format("The pack {} {}.", pack->origin, why_not_in(*pack, source, toolchain, releases)));
    if (!pack->differences.empty()) lines.push_back(fmt::format("That pack was built with {}.", pack->differences));
  }
  if (lines.empty()) lines.emplace_back("No kernel pack is loaded; name one in NVFUSER_KERNELS.");
  if (const std::filesystem::path folder = cache_directory(); !folder.empty()) {
    const std::string reason = why_not_read(folder);
    lines.push_back(fmt::format("The cache folder {} {}.", folder.string(),
                                reason.empty() ? "does not have it" : "is not read: " + reason));
  }
  return fmt::format("{}", fmt::join(lines, "\n"));
}

}  // namespace nvfuser

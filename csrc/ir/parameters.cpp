#include "ir/parameters.h"

#include "support/require.h"

namespace nvfuser {
namespace {

size_t position_of(ParallelType type) {
  NVF_REQUIRE(isParallelTypeThread(type), "LaunchParams: expected a thread or a block index, but got {}", type);
  return static_cast<size_t>(type) - static_cast<size_t>(ParallelType::TIDx);
}

}  // namespace

LaunchParams::LaunchParams(int64_t gdimx, int64_t gdimy, int64_t gdimz, int64_t bdimx, int64_t bdimy, int64_t bdimz) {
  bind(gdimx, ParallelType::BIDx);
  bind(gdimy, ParallelType::BIDy);
  bind(gdimz, ParallelType::BIDz);
  bind(bdimx, ParallelType::TIDx);
  bind(bdimy, ParallelType::TIDy);
  bind(bdimz, ParallelType::TIDz);
}

int64_t LaunchParams::getRawVal(ParallelType type) const { return sizes_[position_of(type)]; }

void LaunchParams::bind(int64_t size, ParallelType type) {
  NVF_REQUIRE(size > 0 || size == UNINITIALIZED_VAL, "LaunchParams: expected a positive size or -1 for {}, but got {}",
              type, size);
  sizes_[position_of(type)] = size;
}

std::string LaunchParams::toString() const {
  return fmt::format("LaunchParams(gdimx={3}, gdimy={4}, gdimz={5}, bdimx={0}, bdimy={1}, bdimz={2})", sizes_[0],
                     sizes_[1], sizes_[2], sizes_[3], sizes_[4], sizes_[5]);
}

bool CompileParams::operator==(const CompileParams& other) const {
  return index_type == other.index_type && maxrregcount == other.maxrregcount &&
         enable_magic_zero == other.enable_magic_zero && enable_ptxas_verbose == other.enable_ptxas_verbose &&
         device == other.device && include_paths == other.include_paths;
}

std::string CompileParams::toString() const {
  return fmt::format("CompileParams(index_type={}, maxrregcount={}, enable_magic_zero={}, enable_ptxas_verbose={}{}{})",
                     index_type.value_or(DataType::Null), maxrregcount, enable_magic_zero, enable_ptxas_verbose,
                     device ? fmt::format(", device={}", *device) : "",
                     include_paths.empty() ? "" : fmt::format(", include_paths={}", include_paths));
}

}  // namespace nvfuser

#include "plan/choices.h"

#include <array>

#include "support/require.h"

namespace nvfuser {

std::string Choices::to_string() const {
  constexpr std::array kSplits = {"block", "cluster", "grid"};
  const auto tiling = [](const Tiling& each) {
    return fmt::format("(vector_width={}, threads={}, unroll={}, idle={})", each.vector_width, each.threads,
                       each.unroll, each.idle);
  };
  std::string text = fmt::format("Choices(rows={}, columns={}, split={}", tiling(rows), tiling(columns),
                                 kSplits.at(static_cast<size_t>(split)));
  const auto add = [&](const char* name, auto Choices::* field) {
    if (this->*field != Choices().*field) text += fmt::format(", {}={}", name, static_cast<int64_t>(this->*field));
  };
  add("peels", &Choices::peels);
  add("blocks_per_row", &Choices::blocks_per_row);
  add("is_persistent", &Choices::is_persistent);
  add("blocks_per_sm", &Choices::blocks_per_sm);
  add("transposes", &Choices::transposes);
  add("moves_runs", &Choices::moves_runs);
  add("transposed_width", &Choices::transposed_width);
  add("grid_order", &Choices::grid_order);
  add("folds_grid_y", &Choices::folds_grid_y);
  add("is_online", &Choices::is_online);
  add("keeps_values", &Choices::keeps_values);
  add("reads_back", &Choices::reads_back);
  add("stages", &Choices::stages);
  add("persistent_tiles", &Choices::persistent_tiles);
  add("prefetches", &Choices::prefetches);
  add("regroups_rows", &Choices::regroups_rows);
  add("regroups_columns", &Choices::regroups_columns);
  add("uses_dependent_launch", &Choices::uses_dependent_launch);
  add("early_blocks", &Choices::early_blocks);
  add("fills_sm", &Choices::fills_sm);
  add("most_threads", &Choices::most_threads);
  return text + ")";
}

std::string Choices::name() const {
  Choices general = *this;
  general.persistent_tiles = 0;
  general.folds_grid_y = general.fills_sm = false;
  if (split != Split::Cluster) general.blocks_per_row = 1;
  return general.to_string();
}

}  // namespace nvfuser

#pragma once

// A large product's plan as MatmulParams, and edits to those as the planner's constraints.

#include <array>

#include "plan/matmul_plan.h"
#include "upstream/matmul_params.h"

namespace nvfuser {

/// These are the enums' members as Python spells them.
inline constexpr std::array kMmaArchNames = {"no_mma", "volta",          "turing",        "ampere",
                                             "hopper", "blackwell_1cta", "blackwell_2cta"};
inline constexpr std::array kBufferingStrategyNames = {"pipelined", "warp_specialized"};
inline constexpr std::array kTilingStrategyNames = {"one_tile_per_cta", "distribute_tiles_across_sms",
                                                    "distribute_stages_across_sms"};
inline constexpr std::array kLoopLevelNames = {"cta_tiles", "warp_tiles"};
inline constexpr std::array kTileOrderNames = {"row_major", "column_major"};

/// It leaves out the launch.
std::unique_ptr<MatmulParams> params_of(const MatmulPlan& plan);

/// Refuses, by name, a field that no kernel of ours has.
MatmulConstraints constraints_of(const MatmulParams& params);

}  // namespace nvfuser

#pragma once

// These are the ways into the loop IR. All give scalar code, which kernel/passes.h vectorises and gives its
// barriers. Lowering itself only calls the device library's exchanges, of which a cluster's waits on an mbarrier.

#include "kernel/loop_ir.h"
#include "plan/attention_plan.h"
#include "plan/matmul_plan.h"
#include "plan/plan.h"
#include "plan/product_plan.h"
#include "schedule/stages.h"

namespace nvfuser::kir {

Kernel lower(const Graph& graph, const Plan& plan);
/// It leaves out the grid, whose plain numbers would tie a recorded lowering to one size.
Kernel lower_without_grid(const Graph& graph, const Plan& plan);
Kernel lower(const Graph& graph, const ProductPlan& plan);
Kernel lower(const Graph& graph, const MatmulPlan& plan);
Kernel lower(const Graph& graph, const AttentionPlan& plan);
Kernel lower(const Graph& graph, const Schedule& schedule);

}  // namespace nvfuser::kir

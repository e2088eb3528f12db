#pragma once

// Each of these maps a Graph to a Graph. Those that remove nodes renumber the rest.

#include "graph/graph.h"

namespace nvfuser {

/// Turns outputs that only view an input into strided views. It runs before `simplify`, which would make views of ops
/// that users expect a fresh tensor from.
Graph return_views(Graph graph);

/// A variance's mean is defined by a sum in Double. This makes it a Reduce by `mean`, which kernels compute in Float,
/// and still exactly where the elements are equal. Leaves the sum for `simplify` to remove.
Graph average_in_float(Graph graph);

/// Shares equal nodes, drops casts and views that change nothing, and removes what no output needs.
Graph simplify(Graph graph);
Graph remove_dead_nodes(Graph graph);

/// Rewrites the scatters that one kernel of stores or atomics would get wrong where an index repeats. Those are the
/// reproducible ones, which all are if `is_deterministic`, and sums in a narrow type. Expects `simplify`.
Graph settle_repeated_indices(Graph graph, bool is_deterministic);

/// Where a scatter into a view of a tensor is put back in that view's place, makes it a scatter into the tensor.
/// Expects `simplify`, and leaves dead nodes.
Graph scatter_through_views(Graph graph);

/// A loop of writes is a kernel for each. This makes arguments of the numbers that differ between them, so that they
/// share their text and compile once.
Graph pass_loop_constants(Graph graph);

/// Turns a product with one use, in a sum, into an fma, unless that could tell it from an equal product. Kernels are
/// compiled without contraction, so a value has the same bits wherever it is computed. Leaves the products for
/// `remove_dead_nodes`.
Graph contract_products(Graph graph);

/// Where a uniform draw is only compared with a constant, as in dropout, compares its random bits with the integer that
/// gives the same answer. That saves converting them.
Graph compare_draws_as_integers(Graph graph);

/// Uses the hardware's exp, division and tanh on values whose largest inputs are 16-bit or narrower,
/// unless a comparison or a rounding to integers could magnify their error.
Graph use_hardware_math(Graph graph);

/// Gives each output a node of its own, and each node the strides that it would be stored with: dense,
/// in the order that the user asked for or else that of its largest operand.
Graph choose_layouts(Graph graph);

/// Reduces in two steps where memory holds only a few reduced elements in a row, as in a channels-last group norm, or
/// where misaligned rows are summed down their columns. Expects `choose_layouts`.
Graph reduce_in_two_steps(Graph graph, int64_t sm_count);

/// Gives each scatter a base that it may overwrite: an earlier scatter, the input that it is written back to, or else a
/// copy. Whatever else reads that base then precedes the scatter. Expects `choose_layouts`, and leaves dead nodes.
Graph choose_scatter_memory(Graph graph);

/// Lets library calls read views without a copy, and outputs view their results and Placed nodes. Expects
/// `choose_layouts`.
Graph view_around_library_calls(Graph graph);

}  // namespace nvfuser

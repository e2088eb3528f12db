#pragma once

// Attention is recognised by its structure. For each query it is
//
//   score[key] = f(sum over the depth of query * key, anything else)
//   weighted[column] = sum over the keys of exp(score - centre) * factors
//
// The centre, and any factor that is the same for all keys, may use the maximum of the scores and the sum of their
// exponentials. Those are known only at the end, so one pass over the keys works about a maximum of its own.

#include <functional>

#include "partition/claims.h"

namespace nvfuser {

struct Attention {
  static constexpr Symbol kKey = "key";
  static constexpr Symbol kDepth = "depth";

  /// A value that a term of the weighted sum is multiplied or divided by.
  struct Factor {
    ValueId value;
    const ElementwiseOp* op;
  };

  /// What an axis of the result counts. Queries share their keys and values, and columns share their scores.
  enum class Role : uint8_t { Head, Query, Column };

  /// It has the axes of the result, and the anchor.
  Segment space;
  std::vector<Role> roles;
  int64_t keys = 0;
  int64_t depth = 0;

  /// Its indices are over those axes, kKey and kDepth. Its first write is the anchor's.
  Dataflow flow;
  /// These are Loads of the reductions, which the kernel answers from its registers.
  ValueId dot = -1;
  ValueId weighted = -1;
  std::optional<ValueId> maximum;
  std::optional<ValueId> total;

  ValueId query = -1;
  ValueId key = -1;
  ValueId score = -1;
  ValueId centre = -1;
  const ElementwiseOp* exp = nullptr;
  /// These vary by key and column, by key alone, and not by key.
  std::vector<Factor> value_factors;
  std::vector<Factor> weight_factors;
  std::vector<Factor> final_factors;

  int64_t extent_of(Role role) const;
  bool is_reduction(ValueId id) const { return id == dot || id == weighted || id == maximum || id == total; }
};

/// For each value, whether it is one that `is_source` accepts, or is computed or addressed from one.
std::vector<bool> derived_from(const Dataflow& flow, const std::function<bool(ValueId)>& is_source);
std::vector<bool> varying_with(const Dataflow& flow, Symbol symbol);

/// The attention that ends in `anchor`, if it is one. `inner` has the dot products, then the weighted sum, and then any
/// other reductions between them and the anchor.
std::optional<Attention> match_attention(const Graph& graph, NodeId anchor, std::span<const NodeId> inner,
                                         std::vector<bool> is_anchor);

/// Claims each attention whose scores and weights nothing else needs, with the pointwise work on its result. It
/// comes before other claims, whose epilogues would cut an attention in two.
void claim_attention(const Graph& graph, Claims& claims);
/// What those kernels load depends on what is stored, so this lists their accesses again once all claims are made.
void settle_attention(const Graph& graph, Claims& claims);

}  // namespace nvfuser

#pragma once

#include "partition/attention.h"
#include "partition/partition.h"

namespace nvfuser {

/// A sufficient condition for a score to be -inf, which needs no dot product.
struct Mask {
  /// Each is a Bool, with the value that it must have.
  std::vector<std::pair<ValueId, bool>> tests;
  /// It must be -inf too.
  ValueId bias;
};

/// Each role's axes are flattened, so that its indices are over kHead, kQuery, kColumn, kKey and kDepth.
struct AttentionWorkload : Attention {
  static constexpr Symbol kHead = "head";
  static constexpr Symbol kQuery = "query";
  static constexpr Symbol kColumn = "column";

  /// The keys or the values.
  struct Stream {
    /// It is kDepth or kColumn.
    Symbol along;
    int64_t width = 0;
    std::vector<ValueId> loads;
    /// Those among the loads that vary along the width.
    std::vector<ValueId> wide_loads;
    /// The bytes that those read for each element, and the most that one of them does.
    int64_t bytes = 0;
    int64_t widest = 1;
    /// It is 0 wherever its loads are.
    bool keeps_zeros = true;
  };

  /// The queries, and the loads of keys and values, before they are widened from one 16-bit type.
  struct NarrowOperands {
    ValueId query;
    ValueId key;
    ValueId value;
  };

  int64_t heads = 0;
  /// This many share each head.
  int64_t queries = 0;
  Stream key_stream;
  Stream value_stream;
  /// It is set only if each weight may be a sum of two numbers of that type, as tensor cores need.
  std::optional<NarrowOperands> narrow;
  std::vector<Mask> masks;
  std::vector<bool> by_key;
  /// What the scores and weights need that is the same for all keys.
  std::vector<ValueId> query_values;
};

AttentionWorkload attention_workload(const Graph& graph, const Partition& parts, const Segment& segment);

}  // namespace nvfuser

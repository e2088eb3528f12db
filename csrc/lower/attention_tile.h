#pragma once

#include "lower/emitter.h"
#include "plan/attention_plan.h"

namespace nvfuser::kir {

/// Where a thread of an attention kernel is, and how it reads there. Keys and queries past the end stand for the last
/// one, so that whatever is read for them is there to read.
class AttentionTile {
 public:
  using Stream = AttentionWorkload::Stream;
  using Body = std::function<void(const Index&)>;

  /// It names the thread's indices in the kernel.
  AttentionTile(Builder& builder, const Graph& graph, const AttentionPlan& plan);

  const Index& thread() const { return thread_; }
  /// Which of its head's blocks this is.
  const Index& part() const { return part_; }
  const Index& first_query() const { return first_query_; }

  /// The body gets the first key of each of the warp's tiles.
  void for_each_tile(const Body& body);
  /// The body gets the step and the start of each of a lane's vectors that lies within the width.
  void for_each_vector(int64_t width, const Tiling& tiling, const Index& lane,
                       const std::function<void(const Index&, const Index&)>& body);

  /// `index`, or the last position below `extent` where it is not below that.
  Index clamped(std::string_view stem, const Index& index, int64_t extent);
  Substitution at_query(const Index& slot);
  Substitution at_key(const Index& key) { return {{Attention::kKey, clamped("key", key, plan_.work.keys)}}; }
  /// It serves only where the key is known to exist.
  Substitution at_existing_key(const Index& key);
  Value exists(const Index& key) const;
  /// Names a flag that is 0 or 1, and tests it.
  Condition is_set(std::string_view stem, Value flag);

  /// Runs `load(true)` if every key of the tile is shown, and otherwise `load(false)`, which tests each. The branch
  /// also keeps the assembler from putting off some loads until others have arrived.
  void load_tile(const Value& is_whole, const std::function<void(bool)>& load);

  /// Emits values at a point of the block's head. Any load that `held` does not answer for is made there and then.
  Emitter emitter_at(Substitution point, Emitter::Lookup held = nullptr);
  /// Copies one element of a load into a local buffer, where its condition holds.
  void copy_in(Emitter& emitter, ValueId load, BufferId buffer, const Index& slot);
  /// Copies a lane's vectors of one key into a local buffer, after those of `earlier` keys.
  void load_vectors(const Stream& stream, const Tiling& tiling, const Index& lane, ValueId load,
                    const Substitution& key, BufferId buffer, const Index& earlier);
  /// Has the block's threads compute one element of its queries each, into shared memory. `layout` gives the query's
  /// slot and the depth for each place there.
  BufferId stage_queries(ValueId query, const std::function<std::pair<Index, Index>(const Index&)>& layout);
  /// Asks L2 for the warp's first tile. That needs no other load, and no result of an earlier kernel.
  void prefetch();
  Index result_offset(Substitution point) const;

  LaunchShape launch() const;

 private:
  Index first_tile() const;
  void prefetch(const Stream& stream, int64_t vector_width, ValueId load);

  Builder& builder_;
  const Graph& graph_;
  const AttentionPlan& plan_;
  Index thread_;
  Index part_;
  Index head_;
  Index first_query_;
};

inline Substitution joined(Substitution first, const Substitution& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// Where a lane keeps an element of its vectors, after those of `earlier` keys or queries.
inline Index element_slot(const Tiling& tiling, const Index& earlier, const Index& step, const Index& element) {
  return (earlier * tiling.unroll + step) * tiling.vector_width + element;
}

}  // namespace nvfuser::kir

// The members of TensorView that put a copy before or after it.

#include <algorithm>

#include "ir/fusion.h"
#include "ir/tensor_view.h"
#include "support/require.h"

namespace nvfuser {
namespace {

/// The type is an attribute of the expression, so it follows that when `cacheBefore` hands it to another tensor.
void define_as_copy(TensorView* copy, TensorView* source, LoadStoreOpType type) {
  std::vector<int64_t> attributes;
  if (type == LoadStoreOpType::LdMatrix || type == LoadStoreOpType::CpAsyncBulkTensorTile)
    attributes.push_back(static_cast<int64_t>(type));
  copy->fusion()->create<Expr>(OpKind::Elementwise, "set", std::vector<Val*>{source}, std::vector<Val*>{copy},
                               attributes);
}

/// Puts an expression in place of `expr`, with `to` wherever that has `from`.
void redefine(const Expr& expr, Val* from, Val* to) {
  std::vector<Val*> inputs = expr.inputs();
  std::vector<Val*> outputs = expr.outputs();
  std::ranges::replace(inputs, from, to);
  std::ranges::replace(outputs, from, to);
  expr.fusion()->create<Expr>(expr.kind(), expr.opName(), inputs, outputs, expr.attributes());
}

}  // namespace

void TensorView::shapeLike(const TensorView& model, bool with_loops) {
  std::unordered_map<const Val*, IterDomain*> counterparts;
  const auto counterparts_of = [&](const auto& ids) {
    Domain found;
    for (const Val* id : ids) {
      if (counterparts.contains(id)) found.push_back(counterparts.at(id));
    }
    return found;
  };
  for (const IterDomain* id : model.dims())
    counterparts[id] = fusion()->create<IterDomain>(id->extent(), id->getIterType());
  logical_ = loop_ = counterparts_of(model.logical_);
  root_.clear();
  Domain in_memory;
  for (const int64_t axis : model.memoryOrder()) in_memory.push_back(logical_[axis]);
  setAllocationDomain(in_memory, true);
  if (!model.hasAllocation()) allocation_.clear();
  if (!with_loops) return;
  for (const Expr* step : transformsBetween(model.logical_, model.loop_)) {
    if (!counterparts.contains(step->input(0))) continue;
    for (size_t i = 0; IterDomain* made : repeatTransform(*step, counterparts_of(step->inputs()))) {
      counterparts[step->output(i++)] = made;
    }
  }
  for (const IterDomain* id : model.loop_) {
    if (counterparts.contains(id)) counterparts.at(id)->parallelize(id->getParallelType());
  }
  loop_ = counterparts_of(model.loop_);
}

TensorView* TensorView::defineCopy(bool with_loops, LoadStoreOpType op_type) {
  auto* copy = fusion()->create<TensorView>(Domain(), dtype());
  copy->shapeLike(*this, with_loops);
  define_as_copy(copy, this, op_type);
  return copy;
}

std::optional<LoadStoreOpType> TensorView::copyType() const {
  const Expr* copy = definition();
  if (!copy || copy->opName() != "set") return std::nullopt;
  return copy->attributes().empty() ? LoadStoreOpType::Set : static_cast<LoadStoreOpType>(copy->attribute(0));
}

TensorView* TensorView::cacheAfter(LoadStoreOpType op_type, CacheOp /*cache_op*/, bool propagate_allocation_domain,
                                   const std::vector<Expr*>& cached_uses) {
  fusion()->requireOwned("cacheAfter", this);
  NVF_REQUIRE(compute_at_ == 0, "cacheAfter: {} is inlined already; make its caches first", toString());
  for (const Expr* use : cached_uses) {
    NVF_REQUIRE(std::ranges::count(uses(), use) != 0,
                "cacheAfter: cached_uses holds an expression that does not read {}", toString());
  }
  std::vector<Expr*> readers = uses();
  std::erase_if(readers, [&](const Expr* use) {
    return use->kind() == OpKind::Size || (!cached_uses.empty() && std::ranges::count(cached_uses, use) == 0);
  });
  NVF_REQUIRE(!readers.empty(), "cacheAfter: nothing reads {}", toString());
  TensorView* cache = defineCopy(false, op_type);
  if (!propagate_allocation_domain || cache->allocation_ == cache->logical_) {
    cache->setAllocationDomain(cache->logical_, true);
    cache->allocation_.clear();
  }
  for (const Expr* reader : readers) redefine(*reader, this, cache);
  return cache;
}

TensorView* TensorView::cacheBefore(LoadStoreOpType op_type) {
  fusion()->requireOwned("cacheBefore", this);
  NVF_REQUIRE(definition(), "cacheBefore: {} is an input, so nothing comes before it", toString());
  NVF_REQUIRE(compute_at_ == 0, "cacheBefore: {} is inlined already; make its caches first", toString());
  auto* cache = fusion()->create<TensorView>(logical_, dtype(), root_);
  cache->loop_ = loop_;
  cache->allocation_ = allocation_;
  cache->contiguity_ = contiguity_;
  redefine(*definition(), this, cache);
  shapeLike(*cache, true);
  define_as_copy(this, cache, op_type);
  return cache;
}

TensorView* TensorView::cacheFork() {
  fusion()->requireOwned("cacheFork", this);
  NVF_REQUIRE(std::ranges::count(fusion()->outputs(), this) != 0, "cacheFork: {} is not an output", toString());
  NVF_REQUIRE(compute_at_ == 0, "cacheFork: {} is inlined already; make its caches first", toString());
  TensorView* copy = defineCopy(true, LoadStoreOpType::Set);
  fusion()->replaceOutput(this, copy);
  return copy;
}

}  // namespace nvfuser

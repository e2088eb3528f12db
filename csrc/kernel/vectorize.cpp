#include <algorithm>

#include "kernel/passes.h"

namespace nvfuser::kir {
namespace {

constexpr int64_t kWordBytes = 4;

/// Returns the test that every element passes, or that some element does, or nothing if those that pass may not be
/// neighbours.
std::optional<Condition> for_elements(const Condition& condition, const Loop& loop, bool all) {
  Condition whole;
  for (const Bound& bound : condition.bounds()) {
    const Traced slope = bound.index.scale_of(loop.counter);
    const Index first = bound.index - Index::counter(loop.counter, loop.end.value) * slope;
    if (first.mentions(loop.counter)) return std::nullopt;
    const bool last_is_worst = (slope > 0) == bound.is_upper;
    whole &= Condition::always_tested(
        {last_is_worst == all ? first + slope * (loop.end.value - 1) : first, bound.limit, bound.is_upper});
  }
  return whole;
}

/// Whether a vector that has an element within each bound is sure to have one within them all.
bool is_one_interval(const Condition& condition, Symbol element) {
  std::vector<Bound> ends = condition.bounds();
  std::erase_if(ends, [&](const Bound& bound) { return !bound.index.mentions(element); });
  std::ranges::sort(ends, {}, &Bound::is_upper);
  return ends.size() == 1 ||
         (ends.size() == 2 && ends[0].index == ends[1].index && ends[0].index.scale_of(element) == 1 &&
          ends[0].is_upper != ends[1].is_upper && ends[0].limit.value < ends[1].limit.value);
}

class Vectorizer {
 public:
  explicit Vectorizer(std::vector<Buffer>& buffers) : buffers_(buffers) {}

  Block rewrite(Block block) {
    if (std::ranges::none_of(block, &Statement::has_body)) return block;
    Block result;
    result.reserve(block.size());
    for (Statement& statement : block) {
      if (Loop* loop = statement.as<Loop>()) {
        loop->body = rewrite(std::move(loop->body));
        if (loop->kind == LoopKind::Vector) {
          loop->kind = LoopKind::Unrolled;
          if (vectorize(*loop, result)) continue;
        }
      } else if (If* branch = statement.as<If>()) {
        branch->body = rewrite(std::move(branch->body));
        branch->otherwise = rewrite(std::move(branch->otherwise));
      }
      result.push_back(std::move(statement));
    }
    return result;
  }

 private:
  /// The store as a copy of one element, if it is one between memory and registers.
  std::optional<VectorCopy> as_copy(const Store& store) const {
    const bool is_store = buffers_[store.buffer].space != Space::Local;
    const Value* source = &store.value;
    if (is_store && source->kind == Value::Kind::Convert) source = source->operands.data();
    if (source->kind != Value::Kind::Load) return std::nullopt;
    VectorCopy copy = is_store ? VectorCopy{store.buffer, store.index, source->buffer, source->index, 1, true}
                               : VectorCopy{source->buffer, source->index, store.buffer, store.index, 1, false};
    const Space memory = buffers_[copy.tensor].space;
    if (memory == Space::Local || memory > Space::Block || buffers_[copy.local].space != Space::Local)
      return std::nullopt;
    return copy;
  }

  bool vectorize(Loop& loop, Block& result) {
    Condition guard;
    const Block* body = &loop.body;
    for (; body->size() == 1 && body->front().as<If>(); body = &body->front().as<If>()->body) {
      guard &= body->front().as<If>()->condition;
    }
    const Store* store = body->size() == 1 ? body->front().as<Store>() : nullptr;
    std::optional<VectorCopy> copy = store ? as_copy(*store) : std::nullopt;
    const std::optional<Condition> all_pass = for_elements(guard, loop, true);
    if (!copy || !all_pass) return false;

    const int64_t width = loop.end.value;
    const int64_t bytes = dataTypeSize(buffers_[copy->tensor].dtype);
    const int64_t widest = vector_width(copy->local_index, loop.counter, width, Node::kVectorBytes / bytes);
    copy->width = std::min(
        widest, vector_width(copy->tensor_index, loop.counter, width, buffers_[copy->tensor].alignment / bytes));
    if (!copy->is_store && 2 * copy->width < widest && is_contiguous(copy->tensor_index, loop.counter, width)) {
      copy->width = widest;
      copy->kind = VectorCopy::Kind::Shifted;
    } else if (!copy->is_store && copy->width == width && is_one_interval(guard, loop.counter)) {
      copy->kind = VectorCopy::Kind::Ragged;
    } else if (buffers_[copy->tensor].is_read_once && copy->width * bytes == Node::kVectorBytes) {
      copy->kind = VectorCopy::Kind::ReadOnce;
    }
    if (copy->width == 1 || copy->width * bytes < kWordBytes) return false;
    if (!copy->is_store && bytes < kWordBytes) buffers_[copy->local].is_packed = true;

    Block copies;
    for (int64_t element = 0; element < width; element += copy->width) {
      VectorCopy piece = *copy;
      piece.tensor_index = copy->tensor_index.substitute({{loop.counter, element}});
      piece.local_index = copy->local_index.substitute({{loop.counter, element}});
      copies.push_back({std::move(piece)});
    }
    if (guard.is_true()) {
      std::ranges::move(copies, std::back_inserter(result));
    } else if (copy->kind == VectorCopy::Kind::Ragged) {
      result.push_back({If{for_elements(guard, loop, false).value_or(*all_pass), std::move(copies)}});
    } else {
      result.push_back({If{*all_pass, std::move(copies), {{std::move(loop)}}}});
    }
    return true;
  }

  std::vector<Buffer>& buffers_;
};

}  // namespace

Kernel vectorize(Kernel kernel) {
  kernel.body = Vectorizer(kernel.buffers).rewrite(std::move(kernel.body));
  return kernel;
}

}  // namespace nvfuser::kir

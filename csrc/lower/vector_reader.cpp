#include "lower/vector_reader.h"

#include <algorithm>

namespace nvfuser::kir {
namespace {

constexpr int64_t kWordBytes = 4;

/// The loads of `flow` that can be made ahead, in sorted lists that differ only by the constants of their offsets.
std::vector<std::vector<ValueId>> loads_by_origin(const Dataflow& flow, std::span<const NodeId> held_nodes) {
  std::vector<std::vector<ValueId>> lists;
  for (ValueId id = 0; id < flow.size(); ++id) {
    const Flow& load = flow[id];
    if (load.kind != FlowKind::Load || !load.gathered.empty() || std::ranges::count(held_nodes, load.node) != 0)
      continue;
    auto same = std::ranges::find_if(lists, [&](const std::vector<ValueId>& list) {
      const Flow& other = flow[list[0]];
      // Digits may cancel in a difference, and leave a constant that neither offset shows.
      return other.node == load.node && other.when == load.when &&
             other.index - load.index == other.index.constant().value - load.index.constant().value;
    });
    if (same == lists.end()) same = lists.emplace(same);
    same->push_back(id);
  }
  for (std::vector<ValueId>& list : lists)
    std::ranges::stable_sort(list, {}, [&](ValueId id) { return flow[id].index.constant().value; });
  return lists;
}

}  // namespace

VectorReader::VectorReader(Builder& builder, const Dataflow& flow, int64_t slots, std::span<const NodeId> held_nodes)
    : builder_(builder), flow_(flow) {
  const auto offset = [&](ValueId id) { return flow[id].index.constant().value; };
  for (const std::vector<ValueId>& list : loads_by_origin(flow, held_nodes)) {
    for (auto first = list.begin(); first != list.end();) {
      const auto gap =
          std::adjacent_find(first, list.end(), [&](ValueId a, ValueId b) { return offset(b) > offset(a) + 1; });
      const ValueId last = gap == list.end() ? list.back() : *gap;
      Vector vector{*first, floor_pow2(offset(last) - offset(*first) + 1)};
      const Flow& load = flow[vector.first];
      vector.buffer = builder.local("loaded", load.dtype, slots * vector.elements, !load.when.is_true());
      builder.buffer(vector.buffer).is_packed = dataTypeSize(load.dtype) < kWordBytes && bytes_of(vector) >= kWordBytes;
      for (; first != list.end() && offset(*first) < offset(vector.first) + vector.elements; ++first)
        places_[*first] = {vectors_.size(), offset(*first) - offset(vector.first)};
      vectors_.push_back(vector);
    }
  }
}

void VectorReader::read_once() {
  for (const Vector& vector : vectors_) {
    const Flow& load = flow_[vector.first];
    // What does not differ from one row to the next is read by every lane.
    if (bytes_of(vector) >= Node::kVectorBytes && load.index.terms().size() > 1)
      builder_.buffer(builder_.tensor(load.node, false)).is_read_once = true;
  }
}

void VectorReader::load(const Index& slot, const Substitution& point) {
  for (const Vector& vector : vectors_) {
    const Flow& load = flow_[vector.first];
    const BufferId tensor = builder_.tensor(load.node, false);
    builder_.guard(load.when.substitute(point), [&] {
      builder_.loop("element", vector.elements, LoopKind::Vector, [&](const Index& element) {
        builder_.add(Store{vector.buffer, slot * vector.elements + element,
                           builder_.load(tensor, load.index.substitute(point) + element)});
      });
    });
  }
}

Value VectorReader::loaded(Emitter& emitter, ValueId id, const Index& slot) {
  const std::optional<Place> place = place_of(id);
  if (!place) return load_now(builder_, emitter, flow_, id);
  const Vector& vector = vectors_[place->vector];
  return builder_.load(vector.buffer, slot * vector.elements + place->element);
}

std::optional<VectorReader::Place> VectorReader::place_of(ValueId id) const {
  const auto found = places_.find(id);
  return found == places_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Value> VectorReader::word_at(size_t vector, int64_t bit, const Index& slot) const {
  const Vector& own = vectors_[vector];
  const int64_t element_bytes = dataTypeSize(flow_[own.first].dtype);
  if (bytes_of(own) < kWordBytes || element_bytes > kWordBytes) return std::nullopt;
  const Index word = slot * (bytes_of(own) / kWordBytes) + bit / 32;
  return call(element_bytes < kWordBytes ? "{0}.words[{1}]" : "unsigned({0}[{1}])", DataType::Int32,
              {builder_.whole(own.buffer, false), index_value(word)});
}

void prefetch_loads(Builder& builder, const Dataflow& flow, const Substitution& point,
                    std::span<const NodeId> held_nodes) {
  for (const std::vector<ValueId>& list : loads_by_origin(flow, held_nodes)) {
    std::optional<int64_t> covered;
    for (const ValueId id : list) {
      const Flow& load = flow[id];
      const int64_t byte = load.index.constant().value * dataTypeSize(load.dtype);
      if (covered && byte < *covered) continue;
      covered = byte + Node::kVectorBytes;
      const Prefetch asked{builder.tensor(load.node, false), load.index.substitute(point)};
      builder.guard(load.when.substitute(point), [&] { builder.add(asked); });
    }
  }
}

Value load_now(Builder& builder, Emitter& emitter, const Dataflow& flow, ValueId id) {
  const Value element = builder.load(builder.tensor(flow[id].node, false), emitter.index_of(id));
  const Condition when = emitter.condition_of(id);
  if (when.is_true()) return builder.let("single", element);
  const BufferId buffer = builder.local("loaded", flow[id].dtype, 1, true);
  builder.guard(when, [&] { builder.add(Store{buffer, 0, element}); });
  return builder.load(buffer, 0);
}

}  // namespace nvfuser::kir

#include "lower/sweeps.h"

#include <algorithm>

#include "plan/runs.h"

namespace nvfuser::kir {

std::vector<ValueId> Sinks::values() const {
  std::vector<ValueId> all;
  all.reserve(kept.size() + accumulated.size() + written.size());
  for (const auto& entry : kept) all.push_back(entry.first);
  for (const Accumulation& sink : accumulated) all.push_back(sink.value);
  for (const Write* write : written) all.insert(all.end(), {write->value, write->address});
  std::erase(all, -1);
  return all;
}

Span Sweeper::span_of(ValueId id) const {
  Span span{work_.variations[id].by_row, work_.variations[id].by_column, varies_by_element_[id]};
  const Flow& value = flow_[id];
  // Equal offsets through a table may be in different tensors.
  if (value.kind != FlowKind::Load || !span.elements || value.index.is_affine() || !value.coordinates.empty())
    return span;
  span.sharing = tile_.sharing_in(value.index);
  for (const Bound& bound : value.when.bounds()) {
    if (span.sharing > 1) span.sharing = std::min(span.sharing, tile_.sharing_in(bound.index));
  }
  if (std::ranges::any_of(value.gathered, [&](ValueId index) { return varies_by_element_[index]; })) span.sharing = 1;
  return span;
}

// An anchor that leaves out axes within a vector has one element for the neighbours along them.
Span Sweeper::span_of(const Write& write, Span swept) const {
  if (work_.least_vector_width > 1 && tile_.width(swept) > 1) swept.sharing = tile_.sharing_in(write.offset);
  return swept;
}

Index Sweeper::slot_in(const Fragment& fragment, const Point& point) const {
  return fragment.is_one_vector ? point.element / fragment.span.sharing : tile_.slot(fragment.span, point);
}

Emitter Sweeper::emitter_at(const Point& point, Substitution symbols) {
  return {builder_, graph_, flow_, std::move(symbols),
          [this, point](Emitter& self, ValueId id) -> std::optional<Value> {
            if (const auto found = fragments.find(id); found != fragments.end())
              return builder_.load(found->second.buffer, slot_in(found->second, point));
            if (flow_[id].kind != FlowKind::Position || !tile_.plan().peeled_for) return std::nullopt;
            // Once its alignment shows, the elements of a vector share their draws of random numbers.
            const Index position = tile_.realigned_within(self.index_of(id));
            return builder_.let("position", convert(index_value(position), flow_[id].dtype));
          }};
}

void Sweeper::copy_in(ValueId id, const Point& point, Substitution symbols, BufferId buffer, const Index& slot,
                      const FoundPiece* piece) {
  std::optional<BufferId> tensor;
  if (const auto table = work_.tables.find(id); table != work_.tables.end()) {
    const FoundPiece found = piece ? *piece : find_piece(builder_, flow_[id], table->second, symbols);
    symbols.emplace_back(PieceTable::kOffset, found.offset);
    tensor = found.tensor;
  }
  Emitter emitter = emitter_at(point, std::move(symbols));
  const Index offset = tile_.realigned(emitter.index_of(id));
  const Value element = builder_.load(tensor ? *tensor : builder_.tensor(flow_[id].node, false), offset);
  builder_.guard(emitter.condition_of(id), [&] { builder_.add(Store{buffer, slot, element}); });
}

void Sweeper::load(ValueId id, const Point* only_vector) {
  const Span span = span_of(id);
  const bool has_gaps = tile_.has_partial_vectors() || tile_.plan().peeled_for || !flow_[id].when.is_true();
  const BufferId buffer = builder_.local("loaded", flow_[id].dtype, tile_.elements(span), has_gaps);
  if (only_vector) {
    load_into(buffer, id, *only_vector);
  } else {
    tile_.for_each_vector(span, [&](const Point& vector) { load_into(buffer, id, vector); });
  }
  fragments[id] = {buffer, span};
}

void Sweeper::load_into(BufferId buffer, ValueId id, const Point& vector) {
  const Span span = span_of(id);
  // Indices do not mention a lone row, yet threads beyond it must not read what its own may be overwriting.
  const Span guarded{span.rows || work_.rows == 1, span.columns, span.elements};
  const auto copy = [&](const FoundPiece* piece) {
    tile_.for_each_element(span, vector, LoopKind::Vector, [&](const Point& point) {
      builder_.guard(tile_.is_inside(guarded, point),
                     [&] { copy_in(id, point, tile_.symbols_at(point), buffer, tile_.slot(span, point), piece); });
    });
  };
  const auto table = work_.tables.find(id);
  if (table == work_.tables.end() || vector.is_edge) return copy(nullptr);
  const int64_t width = tile_.width(span);
  Point any = vector;
  any.element = Index::counter(kElement, width);
  if (!may_straddle_pieces(flow_[id], table->second, tile_.symbols_at(any), kElement, width)) return copy(nullptr);
  // Most vectors lie in one piece all the same.
  const Substitution first = tile_.symbols_at(vector);
  const FoundPiece piece = find_piece(builder_, flow_[id], table->second, first);
  const Value last = index_value(flow_[id].coordinates[0].substitute(first) + (width - 1));
  const Index straddles =
      builder_.let_computed("astride", call("{0} >= {1}", DataType::Null, {last, piece.end}), {0, 1});
  builder_.branch(Condition::below(straddles, 1), [&] { copy(&piece); }, [&] { copy(nullptr); });
}

void Sweeper::load_in_place_of(ValueId id, ValueId source) {
  load(source);
  fragments[id] = fragments.at(source);
}

// Each is read in its own order, and changes hands in shared memory.
void Sweeper::load_transposed(std::span<const ValueId> ids, const std::function<void()>& before_barrier) {
  const LaunchShape launch = tile_.launch();
  const Plan& plan = tile_.plan();
  const int64_t width = plan.transposed_width;
  const auto [first_row, first_column] = tile_.origin();
  std::vector<BufferId> loaded;
  for (const ValueId id : ids) {
    const int64_t steps = ceil_div(columns_spanned(plan) * plan.rows.tile(), launch.threads * width);
    const BufferId buffer = loaded.emplace_back(builder_.local("loaded", flow_[id].dtype, steps * width, true));
    tile_.for_each_vector_down_rows(
        width, [&, row = first_row, column = first_column](const Index& step, const Index& down, const Index& across) {
          const Index first = builder_.let_index(builder_.fresh_name("row"), row + down);
          const Index own_column = builder_.let_index(builder_.fresh_name("column"), column + across);
          builder_.loop("element", width, LoopKind::Vector, [&](const Index& element) {
            const Condition is_inside = Condition::always_tested({first + element, Number::dynamic(work_.rows)}) &
                                        Condition::always_tested({own_column, Number::dynamic(work_.columns)});
            const Substitution symbols{{Workload::kRow, first + element}, {Workload::kColumn, own_column}};
            builder_.guard(is_inside, [&] { copy_in(id, {}, symbols, buffer, step * width + element); });
          });
        });
  }
  const auto pitch = [&](ValueId id) { return transposed_pitch(plan, flow_[id].dtype); };
  std::vector<BufferId> shared;
  for (size_t i = 0; i < ids.size(); ++i) {
    shared.push_back(
        builder_.scratch("tile", flow_[ids[i]].dtype, columns_spanned(plan) * pitch(ids[i]), Space::Block));
    tile_.for_each_vector_down_rows(width, [&](const Index& step, const Index& down, const Index& across) {
      builder_.loop("element", width, LoopKind::Unrolled, [&](const Index& element) {
        builder_.add(Store{shared[i], across * pitch(ids[i]) + down + element,
                           builder_.load(loaded[i], step * width + element)});
      });
    });
  }
  before_barrier();
  for (size_t i = 0; i < ids.size(); ++i) {
    const BufferId buffer =
        builder_.local("transposed", flow_[ids[i]].dtype, tile_.elements(kPerElement), plan.peeled_for.has_value());
    tile_.for_each_vector(kPerElement, [&](const Point& vector) {
      if (vector.is_edge) return load_into(buffer, ids[i], vector);
      tile_.for_each_element(kPerElement, vector, LoopKind::Unrolled, [&](const Point& point) {
        const auto [down, across] = tile_.within_tile(point);
        builder_.add(
            Store{buffer, tile_.slot(kPerElement, point), builder_.load(shared[i], across * pitch(ids[i]) + down)});
      });
    });
    fragments[ids[i]] = {buffer, kPerElement};
  }
}

// Narrowing is left to the store, which does it two elements at a time.
ValueId Sweeper::staged_value(const Write& write) const {
  const Flow& value = flow_[write.value];
  const bool narrows = value.kind == FlowKind::Apply && graph_[value.node].kind == NodeKind::Cast &&
                       isNarrowFloat(value.dtype) && flow_[value.operands[0]].dtype == DataType::Float;
  return narrows && !fragments.contains(write.value) ? value.operands[0] : write.value;
}

// The elements of a vector can be scattered together if they have the same index.
bool Sweeper::is_stored_singly(const Write& write) const {
  const auto varies = [&](ValueId index) { return varies_by_element_[index]; };
  return write.address >= 0 && (write.combiner || std::ranges::any_of(flow_[write.address].gathered, varies));
}

void Sweeper::store_singly(const Write& write, Emitter& emitter) {
  const BufferId tensor = builder_.tensor(write.node, true);
  const Index offset = emitter.index_of(write.address);
  if (!write.combiner) return builder_.add(Store{tensor, offset, emitter.value(write.value)});
  builder_.add(Evaluate{call(fmt::format("atomic_{}({{0}}, {{1}})", write.combiner->combiner().name), DataType::Null,
                             {builder_.whole(tensor, true, offset), emitter.value(write.value)})});
}

// It names the index that a whole vector is scattered to.
Substitution Sweeper::gathered_for(const Write& write, const Point& vector) {
  if (write.address < 0) return {};
  Substitution symbols = emitter_at(vector, tile_.symbols_at(vector)).point_for(write.address);
  std::erase_if(symbols,
                [](const auto& entry) { return entry.first == Workload::kRow || entry.first == Workload::kColumn; });
  return symbols;
}

void Sweeper::add_to(const Sinks::Accumulation& sink, Emitter& emitter, const Point& point) {
  const BufferId buffer = sink.accumulator.buffer;
  const DataType dtype = builder_.buffer(buffer).dtype;
  const Index slot = tile_.slot(sink.span, point);
  if (sink.is_shifted) {
    // A thread that has any element has this one, unless it has only the ends of a peeled row.
    const Index position =
        point.is_edge ? Index() : point.column_step + (tile_.plan().columns.vector_width > 1 ? point.element : 0);
    return builder_.add(Store{buffer, slot,
                              call("{0}.with({1}, {2} == 0)", dtype,
                                   {builder_.load(buffer, slot), emitter.value(sink.value), index_value(position)})});
  }
  const Flow& term = flow_[sink.value];
  if (term.kind != FlowKind::Apply || !graph_[term.node].stays_unrounded() || fragments.contains(sink.value))
    return accumulate(builder_, sink.accumulator, slot, emitter.value(sink.value));
  std::vector<Value> operands{emitter.value(term.operands[0]), emitter.value(term.operands[1]),
                              builder_.load(buffer, slot)};
  builder_.add(Store{buffer, slot, apply(op_named("fma"), dtype, std::move(operands))});
}

// It makes the VectorReduce values of one vector, and returns all that it has added fragments for.
std::vector<ValueId> Sweeper::reduce_within(const Point& vector, Span span, std::span<const ValueId> needed) {
  std::vector<ValueId> added;
  for (const ValueId id : needed) {
    if (flow_[id].kind != FlowKind::VectorReduce) continue;
    const Node& node = graph_[flow_[id].node];
    const ValueId operand = flow_[id].operands[0];
    const auto uses_operand = [&](ValueId user) {
      return user != id && std::ranges::count(flow_[user].operands, operand) != 0;
    };
    std::optional<Fragment> kept;
    if (!fragments.contains(operand) && std::ranges::any_of(needed, uses_operand))
      kept = {builder_.local("kept", flow_[operand].dtype, tile_.width(span)), span, true};
    Span combined = span;
    combined.sharing = flow_[id].neighbours;
    const Accumulator accumulator =
        declare_accumulator(builder_, *node.reduction().op, node.dtype, tile_.width(combined));
    const Fragment result{accumulator.buffer, combined, true};
    tile_.for_each_element(span, vector, LoopKind::Unrolled, [&](const Point& point) {
      const Value element = emitter_at(point, tile_.symbols_at(point)).value(operand);
      if (kept) builder_.add(Store{kept->buffer, point.element, element});
      accumulate(builder_, accumulator, slot_in(result, point), element);
    });
    if (kept) fragments[added.emplace_back(operand)] = *kept;
    fragments[added.emplace_back(id)] = result;
  }
  return added;
}

void Sweeper::compute_element(const Sinks& sinks, std::span<const Fragment> staged, const Point& point) {
  Emitter emitter = emitter_at(point, tile_.symbols_at(point));
  for (size_t i = 0; const Write* write : sinks.written) {
    if (is_stored_singly(*write)) {
      store_singly(*write, emitter);
    } else {
      const Fragment& result = staged[i++];
      builder_.add(Store{result.buffer, slot_in(result, point), emitter.value(staged_value(*write))});
    }
  }
  for (const auto& [id, fragment] : sinks.kept)
    builder_.add(Store{fragment.buffer, tile_.slot(fragment.span, point), emitter.value(id)});
  for (const Sinks::Accumulation& sink : sinks.accumulated) add_to(sink, emitter, point);
}

void Sweeper::compute_vector(const Sinks& sinks, Span span, const Point& vector, bool checks_indices) {
  std::vector<const Write*> in_order = sinks.written;
  std::erase_if(in_order, [&](const Write* write) { return is_stored_singly(*write); });
  const bool may_be_partial = tile_.has_partial_vectors() && tile_.width(span) > 1;
  std::vector<Fragment> staged;
  staged.reserve(in_order.size());
  for (const Write* write : in_order) {
    const Span written = span_of(*write, span);
    staged.push_back({builder_.local("result", flow_[staged_value(*write)].dtype, tile_.width(written), may_be_partial),
                      written, true});
  }
  const auto compute = [&](bool tests_each_element) {
    tile_.for_each_element(span, vector, LoopKind::Unrolled, [&](const Point& point) {
      builder_.guard(tests_each_element ? tile_.is_inside(span, point) : Condition(),
                     [&] { compute_element(sinks, staged, point); });
    });
  };
  // Elements outside the tensor may compute on anything, as long as nothing comes of it.
  if (may_be_partial && (checks_indices || sinks.values().size() > in_order.size())) {
    builder_.branch(tile_.is_wholly_inside(span, vector), [&] { compute(false); }, [&] { compute(true); });
  } else {
    compute(false);
  }
  for (size_t i = 0; const Write* write : in_order) {
    if (const auto run = written_runs_.find(write); run != written_runs_.end()) {
      run->second.put(vector, builder_.load(staged[i++].buffer, 0));
      continue;
    }
    const BufferId tensor = builder_.tensor(write->node, true);
    const Substitution gathered = gathered_for(*write, vector);
    tile_.for_each_element(staged[i].span, vector, LoopKind::Vector, [&](const Point& point) {
      builder_.guard(may_be_partial ? tile_.is_inside(span, point) : Condition(), [&] {
        Substitution symbols = tile_.symbols_at(point);
        symbols.insert(symbols.end(), gathered.begin(), gathered.end());
        builder_.add(
            Store{tensor, tile_.realigned(write->offset.substitute(symbols)),
                  convert(builder_.load(staged[i].buffer, slot_in(staged[i], point)), graph_[write->node].dtype)});
      });
    });
    ++i;
  }
}

void Sweeper::sweep(const Sinks& sinks, Span span) {
  const auto is_held = [&](ValueId id) { return fragments.contains(id); };
  std::vector<ValueId> needed = work_.backward_slice(sinks.values(), is_held);
  std::erase_if(needed, is_held);
  const bool checks_indices =
      std::ranges::any_of(needed, [&](ValueId id) { return flow_[id].kind == FlowKind::CheckedIndex; });

  std::vector<ValueId> late;
  std::vector<ValueId> transposed;
  std::map<ValueId, Run> runs;
  const auto moves_as_run = [&](const auto& access) {
    return tile_.plan().moves_runs && is_run(graph_, work_, access);
  };
  for (const ValueId id : needed) {
    if (flow_[id].kind != FlowKind::Load) continue;
    if (std::ranges::count(work_.transposed, id) != 0) {
      transposed.push_back(id);
    } else if (moves_as_run(flow_[id])) {
      runs.try_emplace(id, builder_, tile_, graph_, flow_[id].node, false).first->second.request();
    } else if (work_.is_shared_by_rows(id) && !checks_indices) {
      late.push_back(id);
    } else {
      load(id);
    }
  }
  load_transposed(transposed, [&] {
    for (auto& entry : runs) entry.second.share();
  });
  for (auto& [id, run] : runs) fragments[id] = {run.deal(), kPerElement};
  for (const Write* write : sinks.written) {
    if (moves_as_run(*write)) written_runs_.try_emplace(write, builder_, tile_, graph_, write->node, true);
  }
  tile_.for_each_vector(span, [&](const Point& vector) {
    builder_.guard(tile_.is_inside(span, vector), [&] {
      for (const ValueId id : late) load(id, &vector);
      const std::vector<ValueId> held = reduce_within(vector, span, needed);
      compute_vector(sinks, span, vector, checks_indices);
      for (const ValueId id : held) fragments.erase(id);
    });
  });
  for (const ValueId id : late) fragments.erase(id);
  for (auto& entry : written_runs_) entry.second.store();
  written_runs_.clear();
}

void Sweeper::keep_row_values(std::span<const ValueId> targets) {
  const auto is_per_row = [&](ValueId id) { return span_of(id).rows && !span_of(id).columns; };
  const auto stops = [&](ValueId id) { return is_per_row(id) || fragments.contains(id); };
  Sinks sinks;
  for (const ValueId id : work_.backward_slice(targets, stops)) {
    if (!is_per_row(id) || fragments.contains(id)) continue;
    sinks.kept.emplace_back(id,
                            Fragment{builder_.local("kept", flow_[id].dtype, tile_.elements(kPerRow), true), kPerRow});
  }
  if (!sinks.kept.empty()) sweep(sinks, kPerRow);
  fragments.insert(sinks.kept.begin(), sinks.kept.end());
}

void Sweeper::prefetch(std::optional<Number> rows_ahead) {
  for (const ValueId id : tile_.plan().prefetched_loads) {
    const Flow& value = flow_[id];
    const Span span = span_of(id);
    if (rows_ahead && !span.rows) continue;
    const auto ask = [&](Point vector) {
      if (vector.is_edge) return;
      if (rows_ahead) vector.row += *rows_ahead;
      const Prefetch asked{builder_.tensor(value.node, false), value.index.substitute(tile_.symbols_at(vector))};
      builder_.guard(tile_.is_inside(span, vector), [&] { builder_.add(asked); });
    };
    // Where a thread takes single elements of a dense row, one request serves for many.
    const bool is_dense =
        work_.row_blocks && tile_.plan().columns.vector_width == 1 && value.index.scale_of(Workload::kColumn) == 1;
    builder_.guard(tile_.leads(span), [&] {
      is_dense ? tile_.for_each_stretch(span, kSectorBytes / dataTypeSize(value.dtype), ask)
               : tile_.for_each_vector(span, ask);
    });
  }
}

}  // namespace nvfuser::kir

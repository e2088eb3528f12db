#include "lower/stager.h"

#include "support/require.h"

namespace nvfuser::kir {
namespace {

Condition from(const Index& index, int64_t least) { return Condition::always_tested({index, least, false}); }

}  // namespace

Stager::Stager(Builder& builder, Tile& tile)
    : builder_(builder),
      work_(tile.plan().work),
      tile_(tile),
      plan_(tile.plan()),
      queue_(builder.local("copies", DataType::Int32, 1)) {
  builder.buffer(queue_).record = "CopyQueue";
  for (const ValueId id : plan_.staged_loads) {
    const int64_t elements =
        (plan_.persistent_tiles + plan_.stages) * tile.plan().threads() * tile.vector_elements(kPerElement);
    stages_[id] = builder.scratch("staged", work_.flow[id].dtype, elements, Space::Staged);
  }
}

Index Stager::stage_of(const Index& position) {
  const std::string name = builder_.fresh_name("stage");
  const std::string text = fmt::format("stage_of<{}, {}>({{0}})", plan_.persistent_tiles, plan_.stages);
  builder_.add(Let{name, call(text, DataType::Null, {index_value(position)})});
  return Index::symbol(name, {0, plan_.persistent_tiles + plan_.stages - 1});
}

// Neighbouring threads have neighbouring vectors, which keeps them out of each other's banks.
Index Stager::place(const Index& stage, const Point& point) const {
  Point vector = point;
  vector.element = 0;
  return (stage * tile_.vector_elements(kPerElement) + tile_.slot(kPerElement, vector)) * tile_.plan().threads() +
         tile_.thread() * tile_.width(kPerElement) + point.element;
}

void Stager::request(const Iteration& iteration, const Index& ahead) {
  const Index stage = stage_of(iteration.position + ahead);
  for (const auto& [id, stages] : stages_) {
    const Flow& value = work_.flow[id];
    tile_.for_each_vector(kPerElement, [&, to = stages](Point vector) {
      if (vector.is_edge) return;
      vector.column += ahead * iteration.stride;
      builder_.guard(tile_.is_inside(kPerElement, vector), [&] {
        builder_.add(AsyncCopy{queue_, tile_.width(kPerElement) * dataTypeSize(value.dtype),
                               builder_.whole(to, true, place(stage, vector)),
                               builder_.whole(builder_.tensor(value.node, false), false,
                                              value.index.substitute(tile_.symbols_at(vector)))});
      });
    });
  }
}

void Stager::request_ahead(const Iteration& iteration, const Index& distance) {
  if (!iteration.is_backwards) return request(iteration, distance);
  builder_.guard(from(iteration.position - distance, 0), [&] { request(iteration, distance * -1); });
}

void Stager::start(const Iteration& iteration) {
  builder_.loop("ahead", plan_.stages - 1, LoopKind::Serial, [&](const Index& distance) {
    request_ahead(iteration, distance);
    builder_.add(CommitGroup{queue_});
  });
}

void Stager::take(const Iteration& iteration, bool is_first_pass, Sweeper& sweeper) {
  const int64_t ahead = plan_.stages - 1;
  const bool starts_empty = is_first_pass || plan_.split == Split::Grid;
  // A later pass starts on the tiles that the one before left in the pipeline stages, and never lacks the persistent
  // ones.
  const Condition is_missing =
      starts_empty             ? Condition()
      : iteration.is_backwards ? from(iteration.number, 1) & from(iteration.position, plan_.persistent_tiles + ahead)
                               : from(iteration.position, plan_.persistent_tiles + 1);
  builder_.guard(is_missing, [&] { request_ahead(iteration, ahead); });
  builder_.add(CommitGroup{queue_});
  builder_.add(WaitGroup{queue_, ahead});

  const Index stage = stage_of(iteration.position);
  for (const auto& [id, stages] : stages_) {
    const BufferId buffer = builder_.local("loaded", work_.flow[id].dtype, tile_.elements(kPerElement),
                                           tile_.plan().peeled_for.has_value());
    tile_.for_each_vector(kPerElement, [&, load = id, source = stages](const Point& vector) {
      if (vector.is_edge) return sweeper.load_into(buffer, load, vector);
      tile_.for_each_element(kPerElement, vector, LoopKind::Vector, [&](const Point& point) {
        builder_.add(Store{buffer, tile_.slot(kPerElement, point), builder_.load(source, place(stage, point))});
      });
    });
    sweeper.fragments[id] = {buffer, kPerElement};
  }
}

}  // namespace nvfuser::kir

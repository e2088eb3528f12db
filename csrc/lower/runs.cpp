#include "lower/runs.h"

namespace nvfuser::kir {

Run::Run(Builder& builder, Tile& tile, const Graph& graph, NodeId tensor, bool is_output)
    : builder_(builder),
      tile_(tile),
      dtype_(graph[tensor].dtype),
      width_(Node::kVectorBytes / dataTypeSize(dtype_)),
      tensor_(builder.tensor(tensor, is_output)),
      shared_(builder.scratch("run", dtype_, tile.plan().rows.tile() * tile.plan().columns.tile(), Space::Block)) {
  // It is not an index expression, which would be simplified differently for each remainder of the tensor's size.
  const Workload& work = tile.plan().work;
  const Index last =
      Index(Number::dynamic(work.rows * work.columns - 1)) - tile.origin().first * Number::dynamic(work.columns);
  last_ = builder.let_computed("last", index_value(last), last.range());
}

void Run::copy(bool is_global, bool to_registers) {
  if (to_registers) vectors_ = builder_.local("vectors", dtype_, tile_.elements_of_run(width_), true);
  tile_.for_each_element_of_run(width_, [&](const Index& slot, const Index& in_run, const Index& in_tensor) {
    const BufferId memory = is_global ? tensor_ : shared_;
    const Index& offset = is_global ? in_tensor : in_run;
    builder_.guard(is_global ? Condition::always_tested({in_run - last_, 1}) : Condition(), [&] {
      builder_.add(to_registers ? Store{vectors_, slot, builder_.load(memory, offset)}
                                : Store{memory, offset, builder_.load(vectors_, slot)});
    });
  });
}

void Run::request() { copy(true, true); }

void Run::share() { copy(false, false); }

BufferId Run::deal() {
  const BufferId own = builder_.local("dealt", dtype_, tile_.elements(kPerElement));
  tile_.for_each_vector(kPerElement, [&](const Point& point) {
    builder_.guard(tile_.is_inside(kPerElement, point), [&] {
      builder_.add(Store{own, tile_.slot(kPerElement, point), builder_.load(shared_, tile_.within_run(point))});
    });
  });
  return own;
}

void Run::put(const Point& point, Value value) {
  builder_.add(Store{shared_, tile_.within_run(point), convert(std::move(value), dtype_)});
}

void Run::store() {
  copy(false, true);
  copy(true, false);
}

}  // namespace nvfuser::kir

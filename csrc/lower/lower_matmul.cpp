// The roles of a block meet only at mbarriers. The producer fills the ring's stages as consumers release them.
// Consumers multiply each stage once it is full, and stage a tile's sums once the epilogue has finished with the last.

#include "graph/op_names.h"
#include "lower/lower.h"
#include "lower/matmul_epilogue.h"

namespace nvfuser::kir {
namespace {

using Matmul = attributes::Matmul;
using Sync = Mbarrier::Kind;

constexpr int64_t kElementBytes = 2;
constexpr int64_t kBox = MatmulShape::kBox;
constexpr int64_t kWarpgroup = MatmulShape::kWarpgroup;
constexpr int64_t kConsumerWarps = 2 * kWarpgroup / kWarp;

Condition below(const Index& index, int64_t limit) { return Condition::always_tested({index, Number::dynamic(limit)}); }

class MatmulLowering {
 public:
  MatmulLowering(const Graph& graph, const MatmulPlan& plan)
      : graph_(graph),
        plan_(plan),
        work_(plan.work),
        first_(graph[work_.panels[0].matmul]),
        terms_(first_.as<Matmul>().terms),
        builder_(graph),
        thread_(builder_.let_builtin("thread", "threadIdx.x", plan.threads())),
        warp_(builder_.let_builtin("warp", "uniform_warp()", plan.threads() / kWarp)),
        block_(builder_.let_builtin("block", "blockIdx.x", plan.clusters())),
        rank_(plan.cluster() > 1 ? builder_.let_builtin("rank", "blockIdx.y", plan.cluster()) : Index()),
        ring_(piped("ring", first_.dtype, plan.stages * plan.stage_elements(), TensorMap::kSwizzlePeriod)),
        staged_(piped("staged", first_.dtype, plan.tile_rows() * plan.columns, TensorMap::kSwizzlePeriod)) {}

  Kernel lower() && {
    initialise_mbarriers();
    builder_.end_early_part();
    builder_.split_roles(Condition::below(warp_, kConsumerWarps), [&] { consume(); }, [&] { assist(); });
    // No block may leave while another can still signal it.
    if (plan_.cluster() > 1) meet_cluster();
    return std::move(builder_).finish(name(), {.grid = {plan_.clusters(), plan_.cluster(), 1},
                                               .threads = plan_.threads(),
                                               .cluster = plan_.cluster(),
                                               .uses_dependent_launch = plan_.uses_dependent_launch,
                                               .blocks_per_sm = 1});
  }

 private:
  std::string name() const {
    std::vector<NodeId> nodes;
    for (const Flow& value : work_.flow.values) {
      if (value.kind != FlowKind::Load) nodes.push_back(value.node);
    }
    for (const MatmulWork::Result& result : work_.results) {
      if (result.kind != MatmulWork::Result::Kind::Elements) nodes.push_back(result.node);
    }
    return kernel_name("matmul", graph_, std::move(nodes));
  }

  BufferId piped(std::string_view stem, DataType dtype, int64_t elements, int64_t alignment = Node::kVectorBytes) {
    const BufferId buffer = builder_.scratch(stem, dtype, elements, Space::Piped);
    builder_.buffer(buffer).alignment = alignment;
    return buffer;
  }

  void sync(Sync kind, BufferId mbarriers, const Index& which, const Index& operand = {}) {
    builder_.add(Mbarrier{kind, mbarriers, which, operand});
  }

  void run(std::string text, std::vector<Value> operands) {
    builder_.add(Evaluate{call(std::move(text), DataType::Null, std::move(operands))});
  }

  // ---- Setting up

  BufferId mbarriers(std::string_view stem, int64_t count, int64_t arrivals) {
    const BufferId buffer = piped(stem, DataType::Int, count);
    builder_.guard(Condition::below(thread_, count), [&] { sync(Sync::Init, buffer, thread_, arrivals); });
    return buffer;
  }

  void meet_cluster() {
    builder_.add(ClusterArrive{});
    builder_.add(ClusterWait{});
  }

  void initialise_mbarriers() {
    const int64_t warps_on_tile = kConsumerWarps / (plan_.is_ping_pong() ? 2 : 1);
    filled_ = mbarriers("filled", plan_.stages, 1);
    released_ = mbarriers("released", plan_.stages, warps_on_tile * plan_.cluster());
    sums_staged_ = mbarriers("sums_staged", 1, warps_on_tile * kWarp);
    sums_read_ = mbarriers("sums_read", 2, plan_.warps_in_epilogue() * kWarp);
    if (plan_.is_ping_pong()) multiplied_ = mbarriers("multiplied", 2, kWarpgroup);
    builder_.add(Barrier{});
    if (plan_.cluster() > 1) meet_cluster();
  }

  /// Waits until something is done for the tile before this one. Even and odd tiles have an mbarrier each, since a
  /// thread that got two phases ahead of one would pass it wrongly.
  void wait_for_last_tile(BufferId pair, const Index& iteration) {
    sync(Sync::Wait, pair, (iteration + 1) % 2, ((iteration + 1) / 2 + 1) % 2);
  }

  void set_registers(int64_t warpgroup) {
    const int64_t wanted = plan_.registers_of(warpgroup);
    if (wanted != plan_.registers_at_start()) builder_.add(SetRegisters{plan_.registers_at_start(), wanted});
  }

  /// Visits every `step`-th tile of the block. All roles and all blocks of a cluster agree on them.
  void for_each_tile(const Index& first, int64_t step,
                     const std::function<void(const Index&, const MatmulTile&)>& body) {
    builder_.strided_loop("iteration", first, Number::dynamic(plan_.iterations()), step, [&](const Index& iteration) {
      const Index number = iteration * Number::dynamic(plan_.clusters()) + block_;
      builder_.guard(below(number, plan_.tiles()), [&] {
        const Number in_batch = Number::dynamic(plan_.tiles_down() * plan_.tiles_across());
        const std::vector<Value> operands = {
            index_value(work_.batch > 1 ? number % in_batch : number), size_value("tiles_down", plan_.tiles_down()),
            size_value("tiles_across", plan_.tiles_across()), size_value("band", plan_.band)};
        const auto position = [&](const char* side, int64_t tiles, int64_t in_cluster) {
          const Value found = call(fmt::format("tile_{}({{0}}, {{1}}, {{2}}, {{3}})", side), DataType::Null, operands);
          return builder_.let_computed(side, found, {0, std::max<int64_t>(tiles - 1, 1)}) * in_cluster +
                 rank_ % in_cluster;
        };
        const Index batch = work_.batch > 1
                                ? builder_.let_computed("batch", index_value(number / in_batch), {0, work_.batch - 1})
                                : Index();
        const Index down = position("down", plan_.tiles_down(), plan_.cluster_down);
        const Index across = position("across", plan_.tiles_across(), plan_.cluster_across);
        body(iteration, {batch, down * plan_.tile_rows(), across * plan_.panel_columns()});
      });
    });
  }

  /// Visits a term's steps along the depth. `count` numbers the steps through all the block's tiles.
  void for_each_step(const Index& iteration, size_t term, const std::function<void(const Index&, const Index&)>& body) {
    const Index first = steps_before(iteration, term);
    builder_.strided_loop("step", 0, Number::dynamic(steps_of(term)), 1,
                          [&](const Index& step) { body(step, first + step); });
  }

  int64_t steps_of(size_t term) const { return ceil_div(terms_[term].depth, kBox); }

  /// It gets a name, or the text would depend on how the steps divide by the stages.
  Index steps_before(const Index& iteration, size_t term) {
    Index count = iteration * Number::dynamic(plan_.shape.steps);
    for (size_t earlier = 0; earlier < term; ++earlier) count += Number::dynamic(steps_of(earlier));
    return builder_.let_computed("steps", index_value(count), {0, count.range().max + plan_.shape.steps});
  }

  // ---- The producer

  /// A matrix of which a tile takes `count` rows or columns. Each of `sharers` blocks copies a part for them all.
  struct Operand {
    BufferId map;
    Matmul::Matrix matrix;
    int64_t count;
    int64_t sharers;
  };

  Operand operand_of(const Node& node, size_t term, bool is_second) {
    const auto& matmul = node.as<Matmul>();
    const Matmul::Matrix& matrix = is_second ? matmul.terms[term].b : matmul.terms[term].a;
    const int64_t count = is_second ? plan_.panel_columns() : plan_.tile_rows();
    const int64_t sharers = is_second ? plan_.cluster_down : plan_.cluster_across;
    const bool is_batched = matrix.batch_stride != 0;
    TensorMap map{.element_bytes = kElementBytes,
                  .offset = kElementBytes * matrix.offset,
                  .dimensions = {{.size = matmul.terms[term].depth, .box = kBox},
                                 {.size = is_second ? matmul.columns : matmul.rows,
                                  .stride = kElementBytes * matrix.stride,
                                  .box = (matrix.is_transposed ? kBox : count) / sharers},
                                 {.size = is_batched ? matmul.batch : 1,
                                  .stride = kElementBytes * (is_batched ? matrix.batch_stride : matrix.stride)}},
                  .swizzle_bytes = kElementBytes * kBox};
    if (matrix.is_transposed) std::swap(map.dimensions[0].size, map.dimensions[1].size);
    return {builder_.tensor_map(node.operands[2 * term + (is_second ? 1 : 0)], map), matrix, count, sharers};
  }

  void copy(const Operand& operand, const MatmulTile& tile, const Index& first, const Index& depth, const Index& stage,
            int64_t offset) {
    const Index batch = operand.matrix.batch_stride == 0 ? Index() : tile.batch;
    const Index part = rank_ % operand.sharers * builder_.buffer(operand.map).map->dimensions[1].box;
    for (int64_t box = 0; box < (operand.matrix.is_transposed ? operand.count : 1); box += kBox) {
      builder_.add(TensorCopy{operand.map,
                              operand.matrix.is_transposed ? std::vector{first + box, depth + part, batch}
                                                           : std::vector{depth, first + part, batch},
                              ring_, stage * plan_.stage_elements() + (part + offset + box) * kBox, filled_, stage,
                              operand.sharers > 1});
    }
  }

  void produce() {
    for_each_tile(0, 1, [&](const Index& iteration, const MatmulTile& tile) {
      for (size_t term = 0; term < terms_.size(); ++term) {
        for_each_step(iteration, term, [&](const Index& step, const Index& count) {
          const Index stage = builder_.let_index(builder_.fresh_name("stage"), count % plan_.stages);
          sync(Sync::Wait, released_, stage, (count / plan_.stages + 1) % 2);
          sync(Sync::ExpectBytes, filled_, stage, kElementBytes * plan_.stage_elements());
          copy(operand_of(first_, term, false), tile, tile.first_row, step * kBox, stage, 0);
          for (int64_t offset = plan_.tile_rows(); const MatmulWork::Panel& panel : work_.panels) {
            copy(operand_of(graph_[panel.matmul], term, true), tile,
                 tile.first_column + Number::dynamic(panel.first_column), step * kBox, stage, offset);
            offset += plan_.panel_columns();
          }
        });
      }
    });
  }

  // ---- The consumers

  Index consumer() const { return digit(warp_, kWarpgroup / kWarp, 2); }
  Index own_first_row() const { return plan_.is_ping_pong() ? Index() : consumer() * plan_.bands * kBox; }

  /// Lane r of each warp tells block r, whose producer may write here too.
  void release(const Index& count) {
    builder_.guard(Condition::below(thread_ % kWarp, plan_.cluster()), [&] {
      sync(plan_.cluster() > 1 ? Sync::ArriveInBlock : Sync::Arrive, released_, count % plan_.stages, thread_ % kWarp);
    });
  }

  /// A stage is released one step late, so that the tensor cores always have the next one's products queued.
  void multiply(const Index& iteration, size_t term, BufferId queue, BufferId sums) {
    const std::string text =
        fmt::format("multiply_stage<{}, {}, {}, {}, {}>({{0}}, {{1}}, {{2}}, {{3}})", plan_.bands, plan_.columns,
                    plan_.instruction_columns(), terms_[term].a.is_transposed, terms_[term].b.is_transposed);
    run("pin_registers({0})", {builder_.whole(sums, true)});
    for_each_step(iteration, term, [&](const Index& step, const Index& count) {
      const Index stage = builder_.let_index(builder_.fresh_name("stage"), count % plan_.stages);
      const Index first = stage * plan_.stage_elements();
      sync(Sync::Wait, filled_, stage, count / plan_.stages % 2);
      builder_.add(WgmmaFence{queue});
      run(text, {builder_.whole(queue, true), builder_.whole(sums, true),
                 builder_.whole(ring_, false, first + own_first_row() * kBox),
                 builder_.whole(ring_, false, first + plan_.tile_rows() * kBox)});
      builder_.add(CommitGroup{queue});
      builder_.add(WaitGroup{queue, 1});
      builder_.guard(Condition::at_least(step, 1), [&] { release(count + (plan_.stages - 1)); });
    });
  }

  void finish_term(const Index& iteration, size_t term, BufferId queue, BufferId sums) {
    builder_.add(WaitGroup{queue, 0});
    run("pin_registers({0})", {builder_.whole(sums, true)});
    release(steps_before(iteration, term + 1) + (plan_.stages - 1));
    if (terms_[term].factor == 1) return;
    builder_.loop("slot", plan_.accumulators(), LoopKind::Unrolled, [&](const Index& slot) {
      const Value factor = constant(terms_[term].factor, DataType::Float);
      builder_.add(Store{sums, slot, apply(op_named("mul"), DataType::Float, {builder_.load(sums, slot), factor})});
    });
  }

  /// Loads a lane's two columns of every 64, if any panel has a bias.
  std::optional<BufferId> load_bias(const MatmulTile& tile) {
    std::optional<BufferId> own;
    for (int64_t slot = 0; const MatmulWork::Panel& panel : work_.panels) {
      const std::optional<StridedView>& bias = graph_[panel.matmul].as<Matmul>().bias;
      if (bias && !own) own = builder_.local("bias", first_.dtype, 2 * plan_.columns / kBox, true);
      for (int64_t i = 0; i < 2 * plan_.panel_columns() / kBox; ++i, ++slot) {
        if (!bias) continue;
        const Index column = tile.first_column + thread_ % kWarp * 2 + (i / 2 * kBox + i % 2);
        const Index offset = (column + Number::dynamic(panel.first_column)) * Number::dynamic(bias->strides[0]) +
                             Number::dynamic(bias->offset);
        const BufferId tensor = builder_.tensor(graph_[panel.matmul].operands.back(), false);
        builder_.guard(below(column, work_.columns),
                       [&] { builder_.add(Store{*own, slot, builder_.load(tensor, offset)}); });
      }
    }
    return own;
  }

  void consume() {
    set_registers(0);
    const BufferId queue = builder_.local("queue", DataType::Int, 1);
    builder_.buffer(queue).record = "WgmmaQueue";
    const bool takes_turns = plan_.is_ping_pong();
    for_each_tile(
        takes_turns ? consumer() : Index(), takes_turns ? 2 : 1, [&](const Index& iteration, const MatmulTile& tile) {
          MatmulEpilogue epilogue(builder_, graph_, plan_, tile, warp_ % plan_.warps_in_epilogue(), thread_ % kWarp);
          if (takes_turns) epilogue.prefetch();
          const BufferId sums = builder_.local("accumulators", DataType::Float, plan_.accumulators());
          builder_.fill(sums, constant(0.0, DataType::Float));
          if (takes_turns) wait_for_last_tile(multiplied_, iteration);
          for (size_t term = 0; term < terms_.size(); ++term) {
            if (term > 0) finish_term(iteration, term - 1, queue, sums);
            multiply(iteration, term, queue, sums);
          }
          if (takes_turns) sync(Sync::Arrive, multiplied_, iteration % 2);
          const std::optional<BufferId> bias = load_bias(tile);
          finish_term(iteration, terms_.size() - 1, queue, sums);
          if (bias) {
            run(fmt::format("add_bias<{}, {}>({{0}}, {{1}})", plan_.bands, plan_.columns),
                {builder_.whole(sums, true), builder_.whole(*bias, false)});
          }
          wait_for_last_tile(sums_read_, iteration);
          run(fmt::format("stage_sums<{}, {}, {}>({{0}}, {{1}})", plan_.bands, plan_.columns, plan_.tile_rows()),
              {builder_.whole(sums, false), builder_.whole(staged_, true, own_first_row() * kBox)});
          sync(Sync::Arrive, sums_staged_, 0);
          if (takes_turns) finish_tile(epilogue, iteration);
        });
  }

  // ---- The epilogue, and the warpgroups after the consumers

  void finish_tile(MatmulEpilogue& epilogue, const Index& iteration) {
    sync(Sync::Wait, sums_staged_, 0, iteration % 2);
    epilogue.run(staged_);
    sync(Sync::Arrive, sums_read_, iteration % 2);
  }

  void run_epilogues() {
    set_registers(2);
    const Index own =
        builder_.let_computed("helper", index_value(warp_ - kConsumerWarps), {0, plan_.epilogue_warps - 1});
    for_each_tile(0, 1, [&](const Index& iteration, const MatmulTile& tile) {
      MatmulEpilogue epilogue(builder_, graph_, plan_, tile, own, thread_ % kWarp);
      epilogue.prefetch();
      finish_tile(epilogue, iteration);
    });
  }

  void assist() {
    const auto as_producer = [&] {
      set_registers(plan_.threads() / kWarpgroup - 1);
      builder_.guard(Condition::at_least(thread_, plan_.threads() - 1), [&] { produce(); });
    };
    if (plan_.is_ping_pong()) return as_producer();
    builder_.split_roles(
        Condition::below(warp_, kConsumerWarps + plan_.epilogue_warps), [&] { run_epilogues(); }, as_producer);
  }

  const Graph& graph_;
  const MatmulPlan& plan_;
  const MatmulWork& work_;
  /// The panels have the same first matrix and the same terms.
  const Node& first_;
  const std::vector<Matmul::Term>& terms_;
  Builder builder_;
  Index thread_;
  Index warp_;
  Index block_;
  Index rank_;
  BufferId ring_;
  BufferId staged_;
  /// These are mbarriers: two for each stage, those of the staged sums, and in ping-pong those that pass the turn.
  BufferId filled_ = -1;
  BufferId released_ = -1;
  BufferId sums_staged_ = -1;
  BufferId sums_read_ = -1;
  BufferId multiplied_ = -1;
};

}  // namespace

Kernel lower(const Graph& graph, const MatmulPlan& plan) { return MatmulLowering(graph, plan).lower(); }

}  // namespace nvfuser::kir

// A block asks for its first weights, and stages the input in shared memory while they come. In each step it multiplies
// the weights that have arrived, and asks for the next. After a tile's last step its warps add up their sums, and one
// of them runs the epilogue.

#include <algorithm>

#include "graph/op_names.h"
#include "lower/all_reduce.h"
#include "lower/lower.h"
#include "lower/pairs.h"

namespace nvfuser::kir {
namespace {

constexpr int64_t kRows = ProductShape::kFragmentRows;
constexpr int64_t kLanes = ProductShape::kLanesInRow;
/// A piece is one vector of the input, and the weights that go with it. It fills this many registers.
constexpr int64_t kPiece = ProductWork::kInputWidth;
constexpr int64_t kPieceWords = 4;

Condition below(const Index& index, int64_t limit) { return Condition::always_tested({index, Number::dynamic(limit)}); }

class ProductLowering {
 public:
  ProductLowering(const Graph& graph, const ProductPlan& plan)
      : graph_(graph),
        plan_(plan),
        shape_(plan.shape),
        work_(plan.work),
        builder_(graph),
        thread_(builder_.let_builtin("thread", "threadIdx.x", plan.threads())),
        block_(builder_.let_builtin("block", "blockIdx.x", plan.blocks())),
        rank_(plan.cluster > 1 ? builder_.let_builtin("rank", "blockIdx.y", plan.cluster) : Index()),
        lane_row_(builder_.let_index("lane_row", digit(thread_, kLanes, kRows))),
        lane_column_(builder_.let_index("lane_column", thread_ % kLanes)),
        depth_warp_(builder_.let_index("depth_warp", digit(thread_, kWarp, plan.depth_warps))),
        feature_warp_(builder_.let_index("feature_warp", thread_ / (kWarp * plan.depth_warps))) {}

  Kernel lower() && {
    for (const Dataflow& weight : work_.weights)
      weights_.emplace_back(builder_, weight, plan_.runs * shape_.groups()).read_once();
    if (plan_.uses_dependent_launch) prefetch_input();
    for (const NodeId tensor : plan_.settled) builder_.buffer(builder_.tensor(tensor, false)).is_settled = true;
    if (plan_.uses_dependent_launch) request(0, !plan_.loads_early);
    builder_.end_early_part();
    if (!plan_.loads_early) request(0, false);
    stage_input();
    builder_.loop("iteration", Number::dynamic(plan_.tiles_in_block), LoopKind::Serial, [&](const Index& iteration) {
      const Accumulator sums =
          declare_accumulator(builder_, reduction_named("sum"), DataType::Float, shape_.accumulators());
      std::optional<VectorReader> preloaded;
      if (plan_.preloads_epilogue) preloaded.emplace(preload_epilogue(iteration));
      builder_.loop("step", Number::dynamic(plan_.steps()), LoopKind::Serial, [&](const Index& step) {
        const Index next = iteration * Number::dynamic(plan_.steps()) + step + 1;
        builder_.loop("run", plan_.runs, LoopKind::Unrolled, [&](const Index& run) {
          multiply(iteration, step, run, sums.buffer);
          if (plan_.reloads_each_run) request_run(next, run, false);
        });
        if (!plan_.reloads_each_run) request(next, false);
      });
      reduce_to_leaders(builder_, plan_.depth_group(), {&sums, 1}, iteration, depth_warp_);
      for_each_result(iteration, [&](const Result& result) { run_epilogue(result, sums.buffer, preloaded); });
    });
    return std::move(builder_).finish(name(), {.grid = {plan_.blocks(), plan_.cluster, 1},
                                               .threads = plan_.threads(),
                                               .cluster = plan_.cluster,
                                               .uses_dependent_launch = plan_.uses_dependent_launch,
                                               .blocks_per_sm = plan_.blocks_per_sm});
  }

 private:
  /// One of a lane's rows and features. `slot` numbers them.
  struct Result {
    Substitution point;
    Index slot;
    Index first_sum;
  };

  std::vector<NodeId> reduction_nodes() const {
    std::vector<NodeId> nodes;
    for (const ProductWork::Reduction& reduction : work_.reductions) nodes.push_back(reduction.node);
    return nodes;
  }

  std::string name() const {
    std::vector<NodeId> nodes = reduction_nodes();
    for (const Dataflow* flow : {&work_.input, &work_.epilogue}) {
      for (const Flow& value : flow->values) {
        if (value.kind != FlowKind::Load) nodes.push_back(value.node);
      }
    }
    return kernel_name("product", graph_, std::move(nodes));
  }

  /// The feature of this lane's row, in one group of a tile.
  Index feature_at(const Index& iteration, int64_t group) const {
    const Index tile = iteration * Number::dynamic(plan_.blocks()) + block_;
    return tile * plan_.tile() + (feature_warp_ * shape_.groups() + group) * kRows + lane_row_;
  }

  /// The number of a warp's run, within its block's share of the depth.
  Index run_at(const Index& step, const Index& run) const {
    return (step * plan_.depth_warps + depth_warp_) * plan_.runs + run;
  }

  Index depth_at(const Index& within_share) const { return rank_ * Number::dynamic(plan_.share()) + within_share; }

  Condition is_inside(const Index& within_share) const {
    return below(depth_at(within_share), shape_.depth) &
           (plan_.cluster > 1 ? below(within_share, plan_.share()) : Condition());
  }

  /// Loads or prefetches the weights of the block's step with this number, counted through all its tiles.
  void request(const Index& count, bool only_prefetches) {
    builder_.loop("run", plan_.runs, LoopKind::Unrolled,
                  [&](const Index& run) { request_run(count, run, only_prefetches); });
  }

  void request_run(const Index& count, const Index& run, bool only_prefetches) {
    const int64_t total = plan_.steps_in_block();
    if (count.range().min >= total) return;
    // One prefetch brings the vectors of a row's four lanes.
    const Condition asks = (count.is_constant() ? Condition() : below(count, total)) &
                           (only_prefetches ? Condition::below(lane_column_, 1) : Condition());
    builder_.guard(asks, [&] {
      const Index iteration = builder_.let_index(builder_.fresh_name("tile"), count / Number::dynamic(plan_.steps()));
      const Index step = builder_.let_index(builder_.fresh_name("ahead"), count % Number::dynamic(plan_.steps()));
      const Index within = run_at(step, run) * shape_.run() + lane_column_ * shape_.width;
      for (int64_t group = 0; group < shape_.groups(); ++group) {
        const Index feature = feature_at(iteration, group);
        const Substitution point{{ProductWork::kFeature, feature},
                                 {ProductWork::kVector, depth_at(within) / shape_.width}};
        builder_.guard(below(feature, shape_.features) & is_inside(within), [&] {
          for (size_t sum = 0; sum < weights_.size(); ++sum) {
            only_prefetches ? prefetch_loads(builder_, work_.weights[sum], point)
                            : weights_[sum].load(run * shape_.groups() + group, point);
          }
        });
      }
    });
  }

  /// What the first row is made from includes a norm's weights, which are not yet in L2.
  void prefetch_input() {
    const Number end = Number::dynamic(shape_.depth / kPiece);
    builder_.strided_loop("early_vector", block_ * plan_.threads() + thread_, end,
                          Number::dynamic(plan_.blocks() * plan_.threads()), [&](const Index& vector) {
                            prefetch_loads(builder_, work_.input,
                                           {{ProductWork::kRow, Index()}, {ProductWork::kVector, vector}},
                                           reduction_nodes());
                          });
  }

  /// Stores the four registers of a piece. A sum does not care in what order its terms come, so each register takes the
  /// two elements that are in the halves of one register of packed weights.
  void store_piece(PairEmitter& emitter, const Dataflow& flow, int64_t piece, BufferId words) {
    const int64_t apart = shape_.width / kPiece;
    for (int64_t word = 0; word < kPieceWords; ++word) {
      const int64_t low = piece * kPiece + word / apart * 2 * apart + word % apart;
      builder_.add(Store{words, piece * kPieceWords + word,
                         emitter.pair(flow.writes[low].value, flow.writes[low + apart].value, work_.dtype)});
    }
  }

  /// The lanes of a warp read neighbouring pieces, so they meet no bank conflict.
  Index staged_at(const Index& run, const Index& piece, const Index& row, const Index& lane_column) const {
    return (((run * (shape_.width / kPiece) + piece) * shape_.staged_rows() + row) * kLanes + lane_column) *
           kPieceWords;
  }

  /// Visits this thread's vectors of a row, having loaded several of them at a time. `body` gets the number of each,
  /// whether it exists, and what makes its values.
  void for_each_vector(
      const Dataflow& flow, const Index& row, int64_t length, bool is_within_share,
      const std::function<void(const Index&, const Condition&, const std::function<PairEmitter()>&)>& body) {
    const int64_t threads = plan_.input_group().size;
    const int64_t unroll = std::min(ceil_pow2(ceil_div(length, threads * kPiece)), input_unroll(flow));
    std::vector<NodeId> held;
    for (const auto& entry : reduced_) held.push_back(entry.first);
    builder_.loop(
        "chunk", Number::dynamic(ceil_div(length, unroll * threads * kPiece)), LoopKind::Serial,
        [&](const Index& chunk) {
          VectorReader reader(builder_, flow, unroll, held);
          for (const bool has_loaded : {false, true}) {
            builder_.loop("slot", unroll, LoopKind::Unrolled, [&](const Index& slot) {
              const Index vector = (chunk * unroll + slot) * threads + thread_ % threads;
              const Index depth = is_within_share ? depth_at(vector * kPiece) : vector * kPiece;
              const Condition exists =
                  below(row, shape_.rows) & (is_within_share ? is_inside(vector * kPiece) : below(depth, length));
              const Substitution point{{ProductWork::kRow, row}, {ProductWork::kVector, depth / kPiece}};
              if (!has_loaded) return builder_.guard(exists, [&] { reader.load(slot, point); });
              body(vector, exists, [&] { return PairEmitter(builder_, graph_, flow, reader, slot, point, reduced_); });
            });
          }
        });
  }

  void reduce_row(const ProductWork::Reduction& reduction, const Index& row) {
    const Node& node = graph_[reduction.node];
    const Accumulator total = declare_accumulator(builder_, *node.reduction().op, node.dtype, 1);
    for_each_vector(reduction.terms, row, shape_.depth, false,
                    [&](const Index&, const Condition& exists, const auto& make_emitter) {
                      builder_.guard(exists, [&] {
                        PairEmitter emitter = make_emitter();
                        for (const Write& term : reduction.terms.writes)
                          accumulate(builder_, total, 0, emitter.single(term.value));
                      });
                    });
    all_reduce(builder_, plan_.input_group(), {&total, 1});
    reduced_[reduction.node] =
        builder_.load(node.is_mean() ? means_of(builder_, total.buffer, shape_.depth) : total.buffer, 0);
  }

  void stage_row(const Index& row) {
    const int64_t pieces = shape_.width / kPiece;
    for_each_vector(work_.input, row, plan_.share(), true,
                    [&](const Index& vector, const Condition& exists, const auto& make_emitter) {
                      // What lies beyond the depth must be zero, since weights are multiplied by it.
                      const BufferId words = builder_.local("piece", DataType::Int32, kPieceWords, true);
                      builder_.guard(exists, [&] {
                        PairEmitter emitter = make_emitter();
                        store_piece(emitter, work_.input, 0, words);
                      });
                      const Index first =
                          staged_at(vector / (kLanes * pieces), vector % pieces, row, digit(vector, pieces, kLanes));
                      builder_.guard(below(row, shape_.rows) & below(vector * kPiece, plan_.share()), [&] {
                        builder_.loop("element", kPieceWords, LoopKind::Vector, [&](const Index& word) {
                          builder_.add(Store{staged_, first + word, builder_.load(words, word)});
                        });
                      });
                    });
  }

  void stage_input() {
    staged_ = builder_.scratch("input", DataType::Int32, plan_.staged_bytes() / 4, Space::Block);
    const int64_t row_threads = plan_.input_group().size;
    const int64_t at_once = plan_.threads() / row_threads;
    builder_.loop("row_step", Number::dynamic(ceil_div(shape_.rows, at_once)), LoopKind::Serial,
                  [&](const Index& row_step) {
                    const Index row = builder_.let_index("input_row", row_step * at_once + thread_ / row_threads);
                    for (const ProductWork::Reduction& reduction : work_.reductions) reduce_row(reduction, row);
                    stage_row(row);
                  });
    reduced_.clear();
    builder_.add(Barrier{});
  }

  /// All of a warp's loads share one scoreboard. After a branch around a run, ptxas would wait on that again for the
  /// next run, and so for the loads that were just issued. A step is therefore free of such branches.
  bool has_whole_steps() const { return shape_.depth % (plan_.cluster * plan_.step()) == 0; }
  bool multiplies_zeros() const { return plan_.reloads_each_run && !has_whole_steps(); }

  /// A lane's weights for one run. A row beyond the features may hold anything, since it goes only into its own sums.
  BufferId weight_fragment(size_t sum, int64_t group, const Index& iteration, const Index& run, const Index& within) {
    const Dataflow& flow = work_.weights[sum];
    const Index feature = feature_at(iteration, group);
    const bool checks_indices = std::ranges::count(flow.values, FlowKind::CheckedIndex, &Flow::kind) != 0;
    const bool is_guarded = checks_indices || shape_.depth % shape_.run() != 0 || multiplies_zeros();
    const BufferId words = builder_.local("weights", DataType::Int32, shape_.width / 2, is_guarded);
    builder_.guard(is_guarded ? below(feature, shape_.features) & is_inside(within) : Condition(), [&] {
      PairEmitter emitter(builder_, graph_, flow, weights_[sum], run * shape_.groups() + group,
                          {{ProductWork::kFeature, feature}, {ProductWork::kVector, depth_at(within) / shape_.width}},
                          reduced_);
      for (int64_t piece = 0; piece < shape_.width / kPiece; ++piece) store_piece(emitter, flow, piece, words);
    });
    return words;
  }

  /// The first of a lane's two sums for a fragment of weights and one of the input. They are of neighbouring rows.
  Index sum_slot(int64_t weight_fragment, const Index& input_fragment) const {
    return (input_fragment * shape_.weight_fragments() + weight_fragment) * 2;
  }

  void multiply(const Index& iteration, const Index& step, const Index& run, BufferId sums) {
    const std::string text =
        fmt::format("multiply_fragments<{}>({{0}}, {{1}}, {{2}}, {{3}})", typeInfo(work_.dtype).cuda_name);
    const Index number = run_at(step, run);
    // It is the same in a whole warp, as `mma.sync` needs.
    const Condition exists = has_whole_steps() ? Condition() : is_inside(number * shape_.run());
    builder_.guard(multiplies_zeros() ? Condition() : exists, [&] {
      std::vector<BufferId> fragments;
      for (int64_t group = 0; group < shape_.groups(); ++group) {
        for (size_t sum = 0; sum < work_.sums.size(); ++sum)
          fragments.push_back(
              weight_fragment(sum, group, iteration, run, number * shape_.run() + lane_column_ * shape_.width));
      }
      builder_.loop("piece", shape_.width / kPiece, LoopKind::Unrolled, [&](const Index& piece) {
        builder_.loop("fragment", shape_.input_fragments(), LoopKind::Unrolled, [&](const Index& fragment) {
          const Index first =
              staged_at(number, piece, fragment * kRows + lane_row_ % shape_.staged_rows(), lane_column_);
          const BufferId input = builder_.local("inputs", DataType::Int32, kPieceWords, multiplies_zeros());
          builder_.guard(multiplies_zeros() ? exists : Condition(), [&] {
            builder_.loop("element", kPieceWords, LoopKind::Vector, [&](const Index& word) {
              builder_.add(Store{input, word, builder_.load(staged_, first + word)});
            });
          });
          const auto piece_of = [&](int64_t which) {
            return builder_.whole(fragments[which], false, piece * kPieceWords);
          };
          for (int64_t upper = 0; upper < shape_.weight_fragments(); upper += 2) {
            builder_.add(Evaluate{call(text, DataType::Null,
                                       {builder_.whole(sums, true, sum_slot(upper, fragment)), piece_of(upper),
                                        piece_of(upper + 1), builder_.whole(input, false)})});
          }
        });
      });
    });
  }

  /// Visits the results of a tile, in the lanes that end up with their sums.
  void for_each_result(const Index& iteration, const std::function<void(const Result&)>& body) {
    builder_.guard(Condition::below(depth_warp_, 1) & Condition::below(rank_, 1), [&] {
      builder_.loop("fragment", shape_.input_fragments(), LoopKind::Unrolled, [&](const Index& fragment) {
        builder_.loop("neighbour", shape_.neighbours(), LoopKind::Unrolled, [&](const Index& neighbour) {
          const Index row = fragment * kRows + lane_column_ * 2 + neighbour;
          for (int64_t group = 0; group < shape_.groups(); ++group) {
            const Index feature = feature_at(iteration, group);
            builder_.guard(below(row, shape_.rows) & below(feature, shape_.features), [&] {
              body({.point = {{ProductWork::kRow, row}, {ProductWork::kFeature, feature}},
                    .slot = (fragment * shape_.neighbours() + neighbour) * shape_.groups() + group,
                    .first_sum = sum_slot(group * shape_.sums, fragment) + neighbour});
            });
          }
        });
      });
    });
  }

  VectorReader preload_epilogue(const Index& iteration) {
    std::vector<NodeId> products;
    for (const ValueId sum : work_.sums) products.push_back(work_.epilogue[sum].node);
    VectorReader reader(builder_, work_.epilogue, shape_.epilogues(), products);
    for_each_result(iteration, [&](const Result& result) { reader.load(result.slot, result.point); });
    return reader;
  }

  /// Computes what follows from one row's sums at one feature.
  void run_epilogue(const Result& result, BufferId sums, std::optional<VectorReader>& preloaded) {
    const Dataflow& flow = work_.epilogue;
    Emitter emitter(builder_, graph_, flow, result.point, [&](Emitter& self, ValueId id) -> std::optional<Value> {
      if (flow[id].kind != FlowKind::Load) return std::nullopt;
      const auto sum = std::ranges::find(work_.sums, id);
      if (sum != work_.sums.end()) return builder_.load(sums, result.first_sum + 2 * (sum - work_.sums.begin()));
      return preloaded ? preloaded->loaded(self, id, result.slot) : load_now(builder_, self, flow, id);
    });
    // No load can rise above a store, so they all come first.
    std::vector<Store> stores;
    for (const Write& write : flow.writes) {
      const Index offset = write.address >= 0 ? emitter.index_of(write.address) : write.offset.substitute(result.point);
      stores.push_back({builder_.tensor(write.node, true), offset, emitter.value(write.value)});
    }
    for (Store& store : stores) builder_.add(std::move(store));
  }

  const Graph& graph_;
  const ProductPlan& plan_;
  const ProductShape& shape_;
  const ProductWork& work_;
  Builder builder_;
  Index thread_;
  Index block_;
  Index rank_;
  Index lane_row_;
  Index lane_column_;
  Index depth_warp_;
  Index feature_warp_;
  /// There is one for each sum.
  std::vector<VectorReader> weights_;
  BufferId staged_ = -1;
  /// The results of the prologue's reductions, for the row that is being staged.
  std::map<NodeId, Value> reduced_;
};

}  // namespace

Kernel lower(const Graph& graph, const ProductPlan& plan) { return ProductLowering(graph, plan).lower(); }

}  // namespace nvfuser::kir

#include <algorithm>
#include <set>

#include "kernel/passes.h"
#include "support/require.h"

namespace nvfuser::kir {
namespace {

struct Scope {
  std::set<std::string, std::less<>> names;
  std::set<BufferId> locals;
  /// Some threads of a block may be elsewhere.
  bool is_divergent = false;
  /// It is in a loop or a branch, so it may not run.
  bool is_nested = false;
  /// The threads of the role that it is in, if that has barriers of its own.
  int64_t barrier_threads = 0;
};

class Verifier {
 public:
  explicit Verifier(const Kernel& kernel) : kernel_(kernel), may_touch_tensors_(!kernel.launch.uses_dependent_launch) {}

  void check(const Block& block, Scope scope) {
    for (const Statement& statement : block) {
      if (!statement.as<Loop>() && !statement.as<If>() && !statement.as<Declare>())
        for_each_access(statement, [&](BufferId id, bool is_write) { check_access(id, is_write, scope); });
      std::visit(
          Overloaded{
              [&](const Declare& declare) { scope.locals.insert(declare.buffer); },
              [&](const Let& let) {
                // The value of a thread or block index is a name of CUDA's.
                if (let.value.kind != Value::Kind::Variable) check(let.value, scope);
                scope.names.insert(let.name);
              },
              [&](const Store& store) {
                check(store.index, scope);
                check(store.value, scope);
              },
              [&](const VectorCopy& copy) {
                check(copy.tensor_index, scope);
                check(copy.local_index, scope);
              },
              [&](const Evaluate& evaluate) { check(evaluate.call, scope); },
              [&](const AsyncCopy& copy) {
                check(copy.to, scope);
                check(copy.from, scope);
              },
              [&](const TensorCopy& copy) {
                check_box(copy.tensor, copy.corner, copy.to, copy.offset, scope);
                check(copy.which, scope);
              },
              [&](const TensorStore& store) { check_box(store.tensor, store.corner, store.from, store.offset, scope); },
              [&](const Mbarrier& mbarrier) { check(mbarrier.which + mbarrier.operand, scope); },
              [&](Barrier barrier) { NVF_ENSURE(!scope.is_divergent && barrier.threads == scope.barrier_threads); },
              [&](ClusterWait) { NVF_ENSURE(!scope.is_divergent && kernel_.launch.cluster > 1); },
              [&](Return) { NVF_ENSURE(!scope.is_divergent && may_touch_tensors_); },
              [&](const Prefetch& asked) { check(asked.index, scope); },
              [&](WaitForPreviousKernel) {
                NVF_ENSURE(!scope.is_nested);
                may_touch_tensors_ = true;
              },
              [&](AdmitNextKernel) { NVF_ENSURE(may_touch_tensors_); }, [&](const Loop& loop) { check(loop, scope); },
              [&](const If& branch) { check(branch, scope); }, [](const auto&) {}},
          statement.node);
    }
  }

  bool has_waited() const { return may_touch_tensors_; }

 private:
  void check(const Loop& loop, Scope scope) {
    check(loop.start, scope);
    scope.is_nested = true;
    scope.names.emplace(loop.counter.name());
    check(loop.body, std::move(scope));
  }

  void check(const If& branch, Scope scope) {
    check(branch.condition, scope);
    scope.is_nested = true;
    Scope role = scope;
    role.barrier_threads = branch.barrier_threads;
    branch.condition.for_each_symbol([&](const Atom& atom) { scope.is_divergent |= atom.symbol != kLaunchSymbol; });
    check(branch.body, branch.barrier_threads != 0 ? role : scope);
    check(branch.otherwise, std::move(scope));
  }

  void check_box(BufferId tensor, const std::vector<Index>& corner, BufferId shared, const Index& offset,
                 const Scope& scope) const {
    const TensorMap* map = kernel_.buffers[tensor].map.get();
    NVF_ENSURE(map && map->dimensions.size() == corner.size());
    NVF_ENSURE(kernel_.buffers[shared].alignment % map->shared_alignment() == 0 &&
               offset.multiple() * map->element_bytes % map->shared_alignment() == 0);
    for (const Index& coordinate : corner) check(coordinate, scope);
    check(offset, scope);
  }

  template <class Expression>
  static void check(const Expression& expression, const Scope& scope) {
    expression.for_each_symbol([&](const Atom& atom) { NVF_ENSURE(scope.names.contains(atom.symbol.name())); });
  }

  static void check(const Value& whole, const Scope& scope) {
    whole.walk([&](const Value& value) {
      NVF_ENSURE(value.kind != Value::Kind::Variable || scope.names.contains(value.text));
      check(value.index, scope);
      check(value.condition, scope);
    });
  }

  void check_access(BufferId id, bool is_write, const Scope& scope) const {
    NVF_ENSURE(0 <= id && id < std::ssize(kernel_.buffers));
    const Buffer& buffer = kernel_.buffers[id];
    NVF_ENSURE(buffer.space != Space::Local || scope.locals.contains(id));
    NVF_ENSURE(buffer.space != Space::Tensor || buffer.is_output || !is_write);
    NVF_ENSURE((buffer.space != Space::Tensor && buffer.space != Space::Grid) || may_touch_tensors_ ||
               (buffer.is_settled && !is_write));
  }

  const Kernel& kernel_;
  bool may_touch_tensors_;
};

}  // namespace

void verify(const Kernel& kernel) {
  Scope scope;
  if (kernel.launch.launches > 1) scope.names.emplace(kLaunchSymbol.name());
  Verifier verifier(kernel);
  verifier.check(kernel.body, scope);
  // The next kernel waits only for this one, and relies on it to have waited for those before.
  NVF_ENSURE(verifier.has_waited());
}

}  // namespace nvfuser::kir

#pragma once

// The loop IR: what one thread does. Planned and hand-scheduled fusions both lower into it.

#include <array>
#include <variant>

#include "graph/piece_table.h"
#include "target/tensor_map.h"

namespace nvfuser::kir {

/// Where a buffer lives. Staged is shared memory in which each thread keeps to its own part, and Piped is shared
/// memory that the kernel's own mbarriers guard. From Block on, threads share the buffer, and the space is their
/// synchronisation scope; in Grid, one launch reads what an earlier one wrote.
enum class Space : uint8_t { Local, Tensor, Staged, Piped, Block, Cluster, Grid };

using BufferId = int32_t;

struct Buffer {
  std::string name;
  DataType dtype;
  Space space;
  int64_t elements = 0;
  /// It is set for a tensor, unless a PieceTable points to that, and for shared memory that a schedule holds one in.
  NodeId node = -1;
  int64_t alignment = Node::kVectorBytes;
  bool is_output = false;
  /// Its narrow elements stay together in 32-bit registers.
  bool is_packed = false;
  /// It is set if each element is this class of the device library, holding `fields` values of `dtype`.
  std::string record;
  int64_t fields = 1;
  /// A loop's iterations use its two halves in turn, so a write need not wait for the last iteration's reads.
  bool is_alternating = false;
  /// It is a tensor through which the threads of a block exchange elements.
  bool is_read_by_block = false;
  /// It is a large tensor whose every element is read once, so it need not stay in any cache.
  bool is_read_once = false;
  /// No kernel that may still be running writes it, so it may be read before the wait for the previous one.
  bool is_settled = false;
  /// It is set for a tensor that only TMA reads or writes.
  std::shared_ptr<const TensorMap> map;

  Space sync_scope() const { return is_read_by_block ? Space::Block : space; }
};

/// The bytes of a number that a kernel takes as an argument.
using Words = std::array<Traced, 2>;

struct Value {
  enum class Kind : uint8_t {
    Constant,  // `constant`; or if `is_dynamic`, a kernel argument that holds `words`
    Argument,  // the call's scalar number `argument`
    Variable,  // `text`
    Index,     // `index`; if it is a size, `text` tells it from others that happen to be equal
    Test,      // whether `condition` holds
    Load,      // `buffer` at `index`
    Buffer,    // `buffer` from `index` on, for a call to read, or to write if `has_effect`
    Convert,   // the operand, cast
    Call,      // `text`, with {0}, {1}... for the operands
  };

  Kind kind;
  DataType dtype = DataType::Null;
  std::string text;
  std::vector<Value> operands;
  Index index;
  Condition condition;
  BufferId buffer = -1;
  PolymorphicValue constant;
  Words words;
  int argument = -1;
  bool is_dynamic = false;
  bool has_effect = false;

  /// Visits it and everything under it.
  void walk(const std::function<void(const Value&)>& visit) const;
};

Value constant(const PolymorphicValue& value, DataType dtype);
Value dynamic_constant(Words words, DataType dtype);
Value index_value(Index index);
/// A number that the kernel takes as an argument.
Value size_value(std::string role, Traced size);
/// The same, even if it is 0 or 1.
Value opaque_size(std::string role, Traced size);
Value test(Condition condition);
Value call(std::string text, DataType dtype, std::vector<Value> operands);
Value apply(const ElementwiseOp& op, DataType dtype, std::vector<Value> operands);
Value convert(Value value, DataType dtype);

struct Statement;
using Block = std::vector<Statement>;

/// Brings a local buffer into scope.
struct Declare {
  BufferId buffer;
  bool is_zeroed = false;
};

/// Names a value. With no dtype it is an index, and `name` is its symbol.
struct Let {
  std::string name;
  Value value;
  DataType dtype = DataType::Null;
};

struct Store {
  BufferId buffer;
  Index index;
  Value value;
};

/// Moves `width` neighbours between a tensor or shared memory and a local buffer in one access. A store may narrow
/// floats.
struct VectorCopy {
  BufferId tensor;
  Index tensor_index;
  BufferId local;
  Index local_index;
  int64_t width;
  bool is_store;
  /// Only a load has another kind than Aligned. If it is Ragged or Shifted it may read, and drop, bytes that share an
  /// aligned vector with the tensor's own.
  enum class Kind : uint8_t { Aligned, Ragged, Shifted, ReadOnce } kind = Kind::Aligned;
};

/// A call made for its effect.
struct Evaluate {
  Value call;
};

/// All the threads of a block wait for each other.
struct Barrier {
  /// If it is not 0, only this many do: those of the role that it stands in.
  int64_t threads = 0;
};

/// The two halves of a cluster's barrier. Nothing is ordered by it: it only tells that every block has started.
struct ClusterArrive {};
struct ClusterWait {};

/// Initialises the mbarriers at the start of a buffer in distributed shared memory.
struct MbarrierInit {
  BufferId buffer;
};

/// Starts a copy from a tensor to shared memory (`cp.async`), in the open group of the thread's `queue`.
struct AsyncCopy {
  BufferId queue;
  int64_t bytes;
  Value to;
  Value from;
};

/// One thread starts a TMA copy of a box. An mbarrier counts its bytes as they land.
struct TensorCopy {
  BufferId tensor;
  std::vector<Index> corner;
  BufferId to;
  Index offset;
  BufferId mbarriers;
  Index which;
  /// The box lands at the same place in every block of the cluster.
  bool is_multicast = false;
};

/// One thread starts a TMA copy of a box from shared memory to a tensor, in the open group of its `queue`. Waiting for
/// the group frees the shared memory.
struct TensorStore {
  BufferId tensor;
  std::vector<Index> corner;
  BufferId from;
  Index offset;
  BufferId queue;
};

/// Orders a thread's accesses of shared memory ahead of the TMA copies that follow its next barrier or arrival.
struct ProxyFence {};

/// An operation on one of a buffer of mbarriers, whose phase ends when no arrivals and no bytes are missing.
struct Mbarrier {
  enum class Kind : uint8_t {
    Init,           // each phase takes `operand` arrivals
    Arrive,         // in this block
    ArriveInBlock,  // in the block of the cluster that has the rank `operand`
    ExpectBytes,    // arrives, and adds `operand` to the missing bytes
    AddBytes,       // adds them without arriving
    Wait,           // until the phase with the parity `operand` has ended; on a new mbarrier, 1 passes
  };

  Kind kind;
  BufferId buffer;
  Index which;
  Index operand;
};

/// A whole warpgroup gives up registers, or waits until others have given up enough for it (`setmaxnreg`).
struct SetRegisters {
  int64_t from;
  int64_t to;
};

/// Orders a warpgroup's uses of registers ahead of its next group of `wgmma`.
struct WgmmaFence {
  BufferId queue;
};

/// Closes the open group of copies, or of `wgmma`.
struct CommitGroup {
  BufferId queue;
};

/// Waits until all but this many of the latest groups have landed.
struct WaitGroup {
  BufferId queue;
  int64_t pending;
};

/// Asks L2 for an element of a tensor. It reads no value, so it is no access.
struct Prefetch {
  BufferId tensor;
  Index index;
};

/// Under programmatic dependent launch, every thread must pass it before any access to a tensor that is not settled.
struct WaitForPreviousKernel {};
/// Once every block has passed one or ended, the next kernel may start. It follows the wait, so at most two kernels
/// compete for an SM.
struct AdmitNextKernel {};

struct Return {};

enum class LoopKind : uint8_t { Serial, Unrolled, Vector };

struct Loop {
  Symbol counter;
  Index start;
  Number end;
  Number step;
  LoopKind kind;
  Block body;
};

struct If {
  Condition condition;
  Block body;
  Block otherwise;
  /// Its sides are the roles of different warps, each with its own registers, so nothing may move out of them.
  bool separates_roles = false;
  /// If it is not 0, `body` is a role of this many threads, which has barriers of its own.
  int64_t barrier_threads = 0;
};

struct Statement {
  std::variant<Declare, Let, Store, VectorCopy, Evaluate, Barrier, ClusterArrive, ClusterWait, MbarrierInit, AsyncCopy,
               TensorCopy, TensorStore, ProxyFence, Mbarrier, SetRegisters, WgmmaFence, CommitGroup, WaitGroup,
               Prefetch, WaitForPreviousKernel, AdmitNextKernel, Return, Loop, If>
      node;

  template <class T>
  T* as() {
    return std::get_if<T>(&node);
  }
  template <class T>
  const T* as() const {
    return std::get_if<T>(&node);
  }
  bool has_body() const { return as<Loop>() || as<If>(); }
};

/// Calls `visit(buffer, is_write)` for each use of a buffer in the statement and under it.
void for_each_access(const Statement& statement, const std::function<void(BufferId, bool)>& visit);

constexpr Symbol kLaunchSymbol = "launch";

struct LaunchShape {
  std::array<int64_t, 3> grid = {1, 1, 1};
  int64_t threads = 1;
  /// A cluster has this many blocks, along the grid's y.
  int64_t cluster = 1;
  /// How many times the kernel is launched, with the same arguments but for kLaunchSymbol, which counts from 0.
  int64_t launches = 1;
  /// The last launch only finishes reductions, so its grid's y is 1.
  bool ends_unsplit = false;
  /// It may start before the kernel ahead of it in the stream has finished.
  bool uses_dependent_launch = false;
  /// No SM has room for more than its even share of blocks, so even one of several launches admits the next early.
  bool fills_sm = false;
  /// How many blocks must fit on an SM together; 0 leaves that to the compiler.
  int64_t blocks_per_sm = 0;
  /// The threads are launched along x alone. This is how the kernel divides them among a y and a z of its own.
  std::array<int64_t, 2> block_yz = {1, 1};
  /// If it is not 0, the same text serves blocks of up to this many threads.
  int64_t most_threads = 0;

  bool operator==(const LaunchShape&) const = default;
};

struct Kernel {
  std::string name;
  std::vector<Buffer> buffers;
  Block body;
  LaunchShape launch;
  /// The kernel takes them together as its last argument. The text calls each by `table_name`.
  std::vector<std::pair<DataType, PieceTable>> tables;
};

std::string table_name(size_t number);

template <class... Visitors>
struct Overloaded : Visitors... {
  using Visitors::operator()...;
};
template <class... Visitors>
Overloaded(Visitors...) -> Overloaded<Visitors...>;

}  // namespace nvfuser::kir

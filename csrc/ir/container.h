#pragma once

#include <string_view>

#include "ir/cloner.h"
#include "ir/nodes.h"

namespace nvfuser {

class TensorView;

/// The part of a Fusion that owns its nodes, and keeps definitions and uses in step.
class IrContainer {
 public:
  IrContainer(const IrContainer&) = delete;
  IrContainer& operator=(const IrContainer&) = delete;

  /// Makes a node. An Expr becomes the definition of its outputs, and any earlier one is removed.
  /// One that does not fit its kind or its outputs, or that closes a cycle, is refused.
  template <class T, class... Args>
  T* create(Args&&... args) {
    auto node = std::make_unique<T>(std::forward<Args>(args)...);
    T* created = node.get();
    adopt(std::move(node));
    return created;
  }

  /// Its outputs are left with no definition. Refuses a transform that a tensor's axes come from.
  void removeExpr(Expr* expr);

  bool inContainer(const Statement* node) const;
  /// Refuses, in the name of `op`, a node that is missing, removed or another fusion's.
  void requireOwned(std::string_view op, const Statement* node) const;

  /// Every tensor and scalar, in order of creation.
  std::vector<Val*> vals() const;
  /// Every tensor, needed or not.
  std::vector<TensorView*> tensors() const;
  /// Every expression, needed or not, transforms of axes included.
  std::vector<Expr*> unordered_exprs() const { return nodesOf<Expr>(); }

 protected:
  IrContainer() = default;
  ~IrContainer() = default;

  /// Fills an empty container.
  IrCloner copyNodes(const IrContainer& from);
  /// Maps each node to itself.
  IrCloner identityCloner() const;
  void swapNodes(IrContainer& other) noexcept;
  /// A tensor that has `val` as an axis or an extent, or that has axes which are made of it. It returns null if there
  /// is none.
  const TensorView* tensorBuiltOn(const Val* val) const;
  /// Removes a value with its definition and its uses.
  void removeWithExprs(Val* val);

  template <class T>
  std::vector<T*> nodesOf() const {
    std::vector<T*> found;
    for (const auto& node : nodes_) {
      if (!node->is_removed_ && node->isA<T>()) found.push_back(static_cast<T*>(node.get()));
    }
    return found;
  }

 private:
  void adopt(std::unique_ptr<Statement> node);
  void link(Expr* expr);
  void claimNodes() noexcept;

  struct NameCounts {
    int64_t tensors = 0;
    int64_t axes = 0;
    int64_t scalars = 0;
    int64_t exprs = 0;
  };

  /// Removed nodes stay allocated, so that using one is an error and not a crash.
  std::vector<std::unique_ptr<Statement>> nodes_;
  NameCounts names_;
};

}  // namespace nvfuser

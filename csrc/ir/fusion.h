#pragma once

#include <unordered_map>

#include "ir/nodes.h"
#include "ir/tensor_view.h"

namespace nvfuser {

/// Maps the nodes of a fusion to those of its copy.
class IrCloner {
 public:
  template <class T>
  T* clone(const T* node) const {
    return node ? static_cast<T*>(copies_.at(node)) : nullptr;
  }
  template <class T>
  std::vector<T*> clone(const std::vector<T*>& nodes) const {
    std::vector<T*> copies;
    copies.reserve(nodes.size());
    for (const T* node : nodes) copies.push_back(clone(node));
    return copies;
  }

 private:
  friend class Fusion;
  std::unordered_map<const Statement*, Statement*> copies_;
};

/// One graph in SSA form. It owns all its nodes; a copy clones them.
class Fusion {
 public:
  Fusion() = default;
  Fusion(const Fusion& other) { copy(&other, this); }
  Fusion(Fusion&& other) noexcept { swap(*this, other); }
  Fusion& operator=(Fusion other) noexcept {
    swap(*this, other);
    return *this;
  }
  ~Fusion() = default;

  static IrCloner copy(const Fusion* from, Fusion* to);
  friend void swap(Fusion& a, Fusion& b) noexcept;

  /// Makes a node. An Expr becomes the definition of its outputs, in place of any earlier one.
  template <class T, class... Args>
  T* create(Args&&... args) {
    auto node = std::make_unique<T>(std::forward<Args>(args)...);
    T* created = node.get();
    adopt(std::move(node));
    return created;
  }

  void addInput(Val* input);
  void addOutput(Val* output);
  const std::vector<Val*>& inputs() const { return inputs_; }
  const std::vector<Val*>& outputs() const { return outputs_; }

  struct Update {
    Val* value;
    TensorView* input;
  };
  /// Writes `value` over an input, after every read of it. As an output too, `value` is that input.
  void addUpdate(Val* value, TensorView* input);
  const std::vector<Update>& updates() const { return updates_; }

  /// Draws from the default generator are numbered as they are defined, whether or not they are used.
  int64_t nextRandomDraw() { return names_.draws++; }
  int64_t randomDraws() const { return names_.draws; }

  /// The expressions that the outputs and updates need, producers first.
  std::vector<Expr*> exprs() const;
  /// Every tensor and scalar, in order of creation.
  std::vector<Val*> vals() const;
  std::string toString() const;
  void printMath() const;

  /// Refuses, in the name of `op`, a value that is missing or belongs to another fusion.
  void requireOwned(std::string_view op, const Val* val) const;

 private:
  void adopt(std::unique_ptr<Statement> node);
  void link(Expr* expr);
  void claimNodes() noexcept;

  struct NameCounts {
    int64_t tensors = 0;
    int64_t axes = 0;
    int64_t scalars = 0;
    int64_t exprs = 0;
    int64_t draws = 0;
  };

  std::vector<std::unique_ptr<Statement>> nodes_;
  std::vector<Val*> inputs_;
  std::vector<Val*> outputs_;
  std::vector<Update> updates_;
  NameCounts names_;
};

/// The expressions that compute `to`, producers first, looking no further back than `from`.
std::vector<Expr*> exprsBetween(const std::vector<Val*>& from, const std::vector<Val*>& to);

}  // namespace nvfuser

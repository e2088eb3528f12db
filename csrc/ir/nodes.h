#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/castable.h"
#include "ir/type.h"

namespace nvfuser {

class Expr;
class Fusion;
class IrCloner;
class IrContainer;

/// A node of the IR, owned by one Fusion.
class Statement : public Castable<Statement> {
 public:
  virtual ~Statement() = default;
  Statement& operator=(const Statement&) = delete;

  Fusion* fusion() const { return fusion_; }
  /// Counts nodes of one class in order of creation.
  int64_t name() const { return name_; }
  virtual std::string toString() const = 0;

 protected:
  Statement() = default;
  Statement(const Statement&) = default;

 private:
  friend class IrContainer;
  /// A copy that points into the original's fusion until relink() is called.
  virtual std::unique_ptr<Statement> shallowCopy() const = 0;
  virtual void relink(const IrCloner& cloner) = 0;

  Fusion* fusion_ = nullptr;
  int64_t name_ = -1;
  bool is_removed_ = false;
};

/// A value. Plain Vals are scalars.
class Val : public Statement {
 public:
  explicit Val(DataType dtype);
  explicit Val(const PolymorphicValue& value, DataType dtype = DataType::Null);

  DataType dtype() const { return dtype_; }
  std::optional<DataType> getDataType() const { return dtype_; }
  /// A scalar is neither a tensor nor an axis.
  bool isScalar() const;
  bool isConst() const { return value_.has_value(); }
  /// It is set for literals alone.
  const std::optional<PolymorphicValue>& value() const { return value_; }
  std::optional<int64_t> constantInt() const;
  Expr* definition() const { return definition_; }
  const std::vector<Expr*>& uses() const { return uses_; }
  bool isFusionInput() const { return is_input_; }
  bool isFusionOutput() const { return is_output_; }
  std::string toString() const override;

 protected:
  void relink(const IrCloner& cloner) override;

 private:
  friend class Fusion;
  friend class IrContainer;
  std::unique_ptr<Statement> shallowCopy() const override { return std::make_unique<Val>(*this); }

  DataType dtype_;
  std::optional<PolymorphicValue> value_;
  Expr* definition_ = nullptr;
  std::vector<Expr*> uses_;
  bool is_input_ = false;
  bool is_output_ = false;
};

/// What an Expr does, with its (inputs) and [attributes].
enum class OpKind : uint8_t {
  Elementwise,  // (operands...), a row of the op table
  Cast,         // (x)
  Reduce,       // (x) [axes...], a row of the table of reductions
  Scan,         // (x) [axis], the scan of such a row
  Size,         // (x) [axis]
  Broadcast,    // (x) [whether each output axis is new...]
  Expand,       // (x, sizes...)
  Permute,      // (x) [input axis of each output axis...]
  Squeeze,      // (x) [axes...]
  Reshape,      // (x, sizes...)
  Slice,        // (x, starts..., ends..., steps...) [whether bounds are taken as given]
  Select,       // (x, position) [axis]
  Pad,          // (x, fill, before and after for each axis, last axis first...)
  Cat,          // (pieces...) [axis]
  Gather,       // (x, index) [axis]
  Scatter,      // (x, index, src) [axis]
  TileScales,   // (x), or (x, first row of each group, first padded row of each group)
  Full,         // (fill, sizes...)
  Iota,         // (length)
  Random,       // (seed, offset, sizes...) [-1, or the number of an implicit draw, which ignores seed and offset]
  Library,      // (operands..., sizes of each result...) [operand count, `like` of each result...]
  Split,        // (axis) [factor, whether it sizes the inner axis] -> outer, inner
  Merge,        // (outer, inner)
  Swizzle,      // (x, y) [SwizzleType] -> x, and y in an order that depends on x
};

/// An operation. There is one class for all of them: ops differ in data alone.
class Expr final : public Statement {
 public:
  Expr(OpKind kind, std::string op_name, std::vector<Val*> inputs, std::vector<Val*> outputs,
       std::vector<int64_t> attributes = {});

  OpKind kind() const { return kind_; }
  /// Whether it makes axes of axes.
  bool isTransform() const { return kind_ == OpKind::Split || kind_ == OpKind::Merge || kind_ == OpKind::Swizzle; }
  const std::string& opName() const { return op_name_; }
  const std::vector<Val*>& inputs() const { return inputs_; }
  const std::vector<Val*>& outputs() const { return outputs_; }
  const std::vector<int64_t>& attributes() const { return attributes_; }
  Val* input(size_t index) const { return inputs_.at(index); }
  Val* output(size_t index) const { return outputs_.at(index); }
  int64_t attribute(size_t index) const { return attributes_.at(index); }
  std::string toString() const override;

 private:
  std::unique_ptr<Statement> shallowCopy() const override { return std::make_unique<Expr>(*this); }
  void relink(const IrCloner& cloner) override;

  OpKind kind_;
  std::string op_name_;
  std::vector<Val*> inputs_;
  std::vector<Val*> outputs_;
  std::vector<int64_t> attributes_;
};

}  // namespace nvfuser

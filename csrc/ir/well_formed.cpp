#include "ir/well_formed.h"

#include <algorithm>
#include <span>

#include "ir/fusion.h"
#include "support/require.h"

namespace nvfuser {
namespace {

constexpr int64_t kScalar = -1;

int64_t rank_of(const Val* val) {
  const auto* tensor = dynamic_cast<const TensorView*>(val);
  return tensor ? tensor->rank() : kScalar;
}

std::string in_words(int64_t rank, DataType dtype) {
  return rank == kScalar ? fmt::format("a scalar of {}", dtype) : fmt::format("a rank-{} tensor of {}", rank, dtype);
}

std::vector<int64_t> reduced_axes(const Val* val) {
  std::vector<int64_t> axes;
  if (!val->isA<TensorView>()) return axes;
  for (int64_t axis = 0; const IterDomain* id : val->as<TensorView>()->getLogicalDomain()) {
    if (id->isReduction()) axes.push_back(axis);
    ++axis;
  }
  return axes;
}

class FormChecker {
 public:
  explicit FormChecker(const Expr& expr) : expr_(expr), in_(expr.inputs()), attributes_(expr.attributes()) {}

  void check() const {
    expect(!in_.empty() && !expr_.outputs().empty(), "at least one operand and one result");
    if (expr_.isTransform()) return check_transform();
    expect(std::ranges::none_of(in_, &Val::isA<IterDomain>) &&
               std::ranges::none_of(expr_.outputs(), &Val::isA<IterDomain>),
           "tensors and scalars, not axes");
    for (const Val* result : expr_.outputs()) {
      expect(expr_.kind() == OpKind::Reduce || reduced_axes(result).empty(), "a result with no reduction axis");
    }
    if (expr_.kind() == OpKind::Library) return check_library_call();
    expect(expr_.outputs().size() == 1, "one result");
    check_op(expr_.output(0));
  }

 private:
  void expect(bool holds, std::string_view what) const {
    NVF_REQUIRE(holds, "{}: expected {}, but got {}", expr_.opName(), what, expr_.toString());
  }

  void expect_type(const Val* val, int64_t rank, DataType dtype) const {
    NVF_REQUIRE(rank_of(val) == rank && val->dtype() == dtype, "{}: expected {}, but got {} in {}", expr_.opName(),
                in_words(rank, dtype), val->toString(), expr_.toString());
  }

  void expect_name(std::initializer_list<std::string_view> names) const {
    NVF_REQUIRE(std::ranges::count(names, expr_.opName()) != 0, "{}: expected an op of this kind to be named {}",
                expr_.opName(), fmt::join(names.begin(), names.end(), " or "));
  }

  /// Some operands of any type, and then integer scalars.
  void expect_counts(int64_t operands, int64_t integers, int64_t attributes) const {
    NVF_REQUIRE(std::ssize(in_) == operands + integers && std::ssize(attributes_) == attributes,
                "{}: expected {} operands and {} attributes, but got {}", expr_.opName(), operands + integers,
                attributes, expr_.toString());
    for (const Val* size : std::span(in_).subspan(operands)) {
      expect(size->isScalar() && kindOf(size->dtype()) == TypeKind::Integer, "integer scalars for sizes");
    }
  }

  void expect_axes(int64_t rank) const {
    const auto is_axis = [&](int64_t axis) {
      return 0 <= axis && axis < rank && std::ranges::count(attributes_, axis) == 1;
    };
    expect(std::ranges::all_of(attributes_, is_axis), "distinct axes of the operand");
  }

  void check_transform() const {
    const bool is_split = expr_.kind() == OpKind::Split;
    const bool is_merge = expr_.kind() == OpKind::Merge;
    expect_counts(is_split ? 1 : 2, 0, is_split ? 2 : is_merge ? 0 : 1);
    expect(expr_.outputs().size() == (is_merge ? 1U : 2U), is_merge ? "one result" : "two results");
    expect(
        std::ranges::all_of(in_, &Val::isA<IterDomain>) && std::ranges::all_of(expr_.outputs(), &Val::isA<IterDomain>),
        "axes");
    expect(!is_split || attributes_[0] > 0, "a positive factor");
  }

  void check_library_call() const {
    expect(!attributes_.empty() && 0 < attributes_[0] && attributes_[0] <= std::ssize(in_), "a count of operands");
    expect(std::ranges::all_of(expr_.outputs(), &Val::isA<TensorView>), "tensors as results");
    int64_t sizes = 0;
    for (const Val* result : expr_.outputs()) sizes += rank_of(result);
    expect_counts(attributes_[0], sizes, 1 + std::ssize(expr_.outputs()));
    for (const int64_t like : std::span(attributes_).subspan(1)) {
      expect(-1 <= like && like < attributes_[0], "an operand or -1 for the layout of each result");
    }
  }

  void check_pointwise(const Val* result) const {
    int64_t rank = kScalar;
    for (const Val* operand : in_) rank = std::max(rank, rank_of(operand));
    expect_type(result, rank, result->dtype());
    for (int64_t from_end = 1; from_end <= rank; ++from_end) {
      if (!result->as<TensorView>()->getLogicalDomain().end()[-from_end]->isBroadcast()) continue;
      for (const Val* operand : in_) {
        if (rank_of(operand) < from_end) continue;
        const IterDomain* id = operand->as<TensorView>()->dims().end()[-from_end];
        expect(id->isBroadcast() || id->extent()->constantInt() == 1, "a broadcast axis only where operands have one");
      }
    }
  }

  void check_op(const Val* result) const {
    const int64_t rank = std::max<int64_t>(rank_of(in_[0]), 0);
    const int64_t result_rank = std::max<int64_t>(rank_of(result), 0);
    const DataType dtype = in_[0]->dtype();
    const int64_t operands = std::ssize(in_);
    // The first operand is a tensor, and the result is one of its dtype.
    const auto expect_tensors = [&](int64_t rank_made) {
      expect_type(in_[0], rank, dtype);
      expect_type(result, rank_made, dtype);
    };
    const auto expect_along_axis = [&](int64_t leading, int64_t integers) {
      expect_counts(leading, integers, 1);
      expect_axes(rank_of(in_[0]));
    };
    switch (expr_.kind()) {
      case OpKind::Elementwise:
        expect_counts(operands, 0, expr_.opName() == "set" && !attributes_.empty() ? 1 : 0);
        return check_pointwise(result);
      case OpKind::Cast:
        expect_name({"cast"});
        expect_counts(1, 0, 0);
        return check_pointwise(result);
      case OpKind::Reduce:
        expect_counts(1, 0, std::ssize(attributes_));
        expect_tensors(result_rank);
        return expect(
            std::ssize(result->as<TensorView>()->getMaybeRootDomain()) == rank && reduced_axes(result) == attributes_,
            "a result that has the operand's axes, and reduces those that are listed");
      case OpKind::Scan:
        expect_along_axis(1, 0);
        return expect_tensors(rank);
      case OpKind::Size:
        expect_along_axis(1, 0);
        return expect_type(result, kScalar, DataType::Int);
      case OpKind::Broadcast:
        expect_counts(1, 0, result_rank);
        expect(std::ranges::count(attributes_, 0) == rank, "a 0 for each axis of the operand");
        return expect_tensors(result_rank);
      case OpKind::Expand:
        expect_counts(1, result_rank, 0);
        return expect_tensors(std::max(rank, result_rank));
      case OpKind::Permute:
        expect_counts(1, 0, rank);
        expect_axes(rank);
        return expect_tensors(rank);
      case OpKind::Squeeze:
        expect_counts(1, 0, std::ssize(attributes_));
        expect_axes(rank);
        return expect_tensors(rank - std::ssize(attributes_));
      case OpKind::Reshape:
        expect_counts(1, result_rank, 0);
        return expect_tensors(result_rank);
      case OpKind::Slice:
        expect_counts(1, 3 * rank, 1);
        return expect_tensors(rank);
      case OpKind::Select:
        expect_along_axis(1, 1);
        return expect_tensors(rank - 1);
      case OpKind::Pad:
        expect_counts(2, 2 * std::clamp<int64_t>(operands / 2 - 1, 0, rank), 0);
        expect_type(in_[1], kScalar, dtype);
        return expect_tensors(rank);
      case OpKind::Cat:
        expect_along_axis(operands, 0);
        for (const Val* piece : in_) expect_type(piece, rank, dtype);
        return expect_tensors(rank);
      case OpKind::Gather:
        expect_along_axis(2, 0);
        expect_type(in_[1], rank, DataType::Int);
        return expect_tensors(rank);
      case OpKind::Scatter:
        expect_along_axis(3, 0);
        expect_type(in_[1], rank, DataType::Int);
        expect_type(in_[2], in_[2]->isScalar() ? kScalar : rank, dtype);
        return expect_tensors(rank);
      case OpKind::TileScales:
        expect_counts(operands == 1 ? 1 : 3, 0, 0);
        expect_type(in_[0], 2, dtype);
        for (const Val* offsets : std::span(in_).subspan(1)) expect_type(offsets, 1, DataType::Int32);
        return expect_tensors(2);
      case OpKind::Full:
        expect_counts(1, result_rank, 0);
        expect_type(in_[0], kScalar, dtype);
        return expect_type(result, result_rank, dtype);
      case OpKind::Iota:
        expect_counts(0, 1, 0);
        return expect_type(result, 1, DataType::Int);
      case OpKind::Random:
        expect_name({"random_uniform", "random_normal"});
        expect_counts(2, result_rank, 1);
        for (const Val* word : {in_[0], in_[1]}) expect_type(word, kScalar, DataType::Int);
        expect(attributes_[0] < expr_.fusion()->randomDraws(), "a draw that nextRandomDraw has numbered");
        return expect_type(result, result_rank,
                           result->dtype() == DataType::Double ? DataType::Double : DataType::Float);
      case OpKind::Library:
      case OpKind::Split:
      case OpKind::Merge:
      case OpKind::Swizzle:
        break;
    }
    NVF_UNREACHABLE();
  }

  const Expr& expr_;
  const std::vector<Val*>& in_;
  const std::vector<int64_t>& attributes_;
};

void require_no_cycle(const Expr& expr) {
  const auto require_not_read_by = [&](const Expr& reader) {
    for (const Val* result : expr.outputs()) {
      NVF_REQUIRE(std::ranges::count(reader.inputs(), result) == 0, "{}: {} would be computed from itself",
                  expr.opName(), result->toString());
    }
  };
  require_not_read_by(expr);
  // This spares the usual, new result a walk of the graph.
  if (std::ranges::all_of(expr.outputs(), [](const Val* result) { return result->uses().empty(); })) return;
  for (const Expr* earlier : exprsBetween(expr.outputs(), expr.inputs())) require_not_read_by(*earlier);
}

}  // namespace

void require_well_formed(const Expr& expr) {
  FormChecker(expr).check();
  require_no_cycle(expr);
}

}  // namespace nvfuser

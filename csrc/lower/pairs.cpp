#include "lower/pairs.h"

#include <algorithm>
#include <bit>

namespace nvfuser::kir {
namespace {

/// The widest field that is converted by its bits.
constexpr int64_t kMostBits = 8;

/// Whether a type has every whole number in the range. bfloat16 has those up to 256, and float16 more.
bool holds(DataType dtype, Range range) {
  const int bytes = dataTypeSize(dtype);
  if (kindOf(dtype) == TypeKind::Floating) return bytes > 1 && range.min >= -256 && range.max <= 256;
  if (kindOf(dtype) != TypeKind::Integer) return false;
  const int64_t half = int64_t{1} << (8 * std::min(bytes, 4) - 1);
  const bool is_unsigned = dtype == DataType::Byte || dtype == DataType::UInt64;
  return is_unsigned ? range.min >= 0 && range.max < 2 * half : range.min >= -half && range.max < half;
}

}  // namespace

Range PairEmitter::Field::range() const {
  const int64_t least = offset - (is_signed ? int64_t{1} << (bits - 1) : 0);
  return {least, least + (int64_t{1} << bits) - 1};
}

PairEmitter::PairEmitter(Builder& builder, const Graph& graph, const Dataflow& flow, VectorReader& reader, Index slot,
                         Substitution point, const std::map<NodeId, Value>& held)
    : builder_(builder),
      graph_(graph),
      flow_(flow),
      reader_(reader),
      slot_(std::move(slot)),
      held_(held),
      emitter_(builder, graph, flow, std::move(point),
               [this](Emitter& emitter, ValueId id) { return look_up(emitter, id); }) {}

std::optional<Value> PairEmitter::look_up(Emitter& emitter, ValueId id) {
  const Flow& value = flow_[id];
  if (value.kind == FlowKind::Load) {
    const auto found = held_.find(value.node);
    return found != held_.end() ? found->second : reader_.loaded(emitter, id, slot_);
  }
  // The hardware converts integers to floats too slowly to keep up with memory.
  const std::optional<Field> field = value.dtype == DataType::Float ? field_of(id) : std::nullopt;
  const std::optional<Value> word = field ? shifted_word(field->place, field->first_bit) : std::nullopt;
  if (!field || !word || field->bits > kMostBits) return std::nullopt;
  const std::string text =
      fmt::format("field_as_float<{}, {}, {}>({{0}})", field->bits, field->is_signed, field->offset);
  return builder_.let("whole", call(text, DataType::Float, {*word}));
}

std::optional<int64_t> PairEmitter::whole_constant(ValueId id) const {
  const Flow& value = flow_[id];
  const Node& node = graph_[value.node];
  std::optional<int64_t> number;
  if (value.kind == FlowKind::Position && value.index.is_constant()) {
    number = value.index.constant().value;
  } else if (const auto* known = node.if_is<attributes::Constant>();
             value.kind == FlowKind::Leaf && known && !known->is_dynamic) {
    if (const auto* integer = std::get_if<int64_t>(&known->value)) number = *integer;
    if (const auto* real = std::get_if<double>(&known->value)) number = as_whole(*real);
  } else if (value.kind == FlowKind::Apply && node.kind == NodeKind::Cast) {
    number = whole_constant(value.operands[0]);
  } else if (value.kind == FlowKind::Apply && (node.computes("add") || node.computes("mul"))) {
    const std::optional<int64_t> a = whole_constant(value.operands[0]);
    const std::optional<int64_t> b = a ? whole_constant(value.operands[1]) : std::nullopt;
    if (a && b) number = node.computes("add") ? *a + *b : *a * *b;
  }
  return number && holds(value.dtype, {*number, *number}) ? number : std::nullopt;
}

std::optional<PairEmitter::Field> PairEmitter::field_of(ValueId id) const {
  const Flow& value = flow_[id];
  std::optional<Field> field;
  if (value.kind == FlowKind::Apply) field = applied(value);
  const int64_t bits = int64_t{8} * dataTypeSize(value.dtype);
  if (const auto place = reader_.place_of(id); place && kindOf(value.dtype) == TypeKind::Integer && bits <= 32)
    field = Field{*place, place->element * bits, bits, value.dtype != DataType::Byte};
  return field && holds(value.dtype, field->range()) ? field : std::nullopt;
}

std::optional<PairEmitter::Field> PairEmitter::applied(const Flow& value) const {
  const Node& node = graph_[value.node];
  if (node.kind == NodeKind::Cast) return field_of(value.operands[0]);
  const bool commutes = node.computes("add") || node.computes("bitwise_and");
  if (!commutes && !node.computes("sub") && !node.computes("bitwise_right_shift")) return std::nullopt;
  const size_t side = commutes && whole_constant(value.operands[0]) ? 0 : 1;
  const std::optional<int64_t> number = whole_constant(value.operands[side]);
  std::optional<Field> field = number ? field_of(value.operands[1 - side]) : std::nullopt;
  if (!number || !field) return std::nullopt;
  if (node.computes("add") || node.computes("sub")) {
    field->offset += node.computes("add") ? *number : -*number;
    return field;
  }
  if (field->offset != 0 || *number < 0) return std::nullopt;
  if (node.computes("bitwise_right_shift")) {
    field->first_bit += *number;
    field->bits -= *number;
    return field->bits > 0 ? field : std::nullopt;
  }
  const int64_t kept = std::countr_one(static_cast<uint64_t>(*number));
  if (kept == 0 || *number >> kept != 0 || (kept > field->bits && field->is_signed)) return std::nullopt;
  field->bits = std::min(field->bits, kept);
  field->is_signed = false;
  return field;
}

std::optional<Value> PairEmitter::shifted_word(const VectorReader::Place& place, int64_t first_bit) const {
  std::optional<Value> word = reader_.word_at(place.vector, first_bit, slot_);
  if (!word || first_bit % 32 == 0) return word;
  return call(fmt::format("{{0}} >> {}", first_bit % 32), DataType::Int32, {*word});
}

ValueId PairEmitter::behind_casts(ValueId id, DataType dtype) const {
  for (; flow_[id].kind == FlowKind::Apply && graph_[flow_[id].node].kind == NodeKind::Cast;
       id = flow_[id].operands[0]) {
    const DataType from = flow_[flow_[id].operands[0]].dtype;
    const bool is_exact = from == dtype || from == DataType::Float8_e4m3fn;
    if ((flow_[id].dtype != dtype && flow_[id].dtype != DataType::Float) || (!is_exact && from != DataType::Float))
      break;
  }
  return id;
}

bool PairEmitter::is_exact_in(ValueId id, DataType dtype) const {
  const Flow& value = flow_[id];
  if (value.dtype == dtype || value.dtype == DataType::Float8_e4m3fn || field_of(id)) return true;
  const bool widens =
      value.kind == FlowKind::Apply && graph_[value.node].kind == NodeKind::Cast && value.dtype == DataType::Float;
  return widens && kindOf(flow_[value.operands[0]].dtype) == TypeKind::Floating &&
         is_exact_in(value.operands[0], dtype);
}

/// The pair, if both values come from the same bits of the two halves of a register.
std::optional<Value> PairEmitter::from_one_word(ValueId low, ValueId high, DataType dtype) const {
  const auto word = [&](const VectorReader::Place& a, int64_t a_bit, const VectorReader::Place& b, int64_t b_bit) {
    return a.vector == b.vector && a_bit % 32 < 16 && b_bit == a_bit + 16 ? shifted_word(a, a_bit) : std::nullopt;
  };
  const auto through = [](const std::string& function, const std::optional<Value>& operand) {
    return operand ? std::optional(call(function + "({0})", DataType::Int32, {*operand})) : std::nullopt;
  };
  const char* type = typeInfo(dtype).cuda_name;
  if (const auto a = field_of(low), b = field_of(high); a && b) {
    if (std::tie(a->bits, a->is_signed, a->offset) != std::tie(b->bits, b->is_signed, b->offset) || a->bits > kMostBits)
      return std::nullopt;
    return through(fmt::format("fields_as_pair<{}, {}, {}, {}>", type, a->bits, a->is_signed, a->offset),
                   word(a->place, a->first_bit, b->place, b->first_bit));
  }
  const auto a = reader_.place_of(low);
  const auto b = reader_.place_of(high);
  const DataType stored = flow_[low].dtype;
  if (!a || !b || (stored != dtype && stored != DataType::Float8_e4m3fn)) return std::nullopt;
  const int64_t bits = int64_t{8} * dataTypeSize(stored);
  const std::optional<Value> both = word(*a, a->element * bits, *b, b->element * bits);
  return stored == dtype ? both : through(fmt::format("float8_as_pair<{}>", type), both);
}

Value PairEmitter::pair(ValueId low, ValueId high, DataType dtype) {
  low = behind_casts(low, dtype);
  high = behind_casts(high, dtype);
  if (std::optional<Value> word = from_one_word(low, high, dtype)) return std::move(*word);
  const char* type = typeInfo(dtype).cuda_name;
  // Float holds the product of two 16-bit floats exactly, so rounding that once is what the paired multiply does.
  const auto is_scaled = [&](const Flow& value) {
    return value.kind == FlowKind::Apply && graph_[value.node].computes("mul") && value.dtype == DataType::Float &&
           std::ranges::all_of(value.operands, [&](ValueId operand) { return is_exact_in(operand, dtype); });
  };
  if (is_scaled(flow_[low]) && is_scaled(flow_[high])) {
    std::vector<Value> factors;
    for (const size_t side : {0, 1})
      factors.push_back(pair(flow_[low].operands[side], flow_[high].operands[side], dtype));
    return call(fmt::format("multiply_pairs<{}>({{0}}, {{1}})", type), DataType::Int32, std::move(factors));
  }
  if (flow_[low].dtype == DataType::Float && flow_[high].dtype == DataType::Float)
    return call(fmt::format("{}::pack({{0}}, {{1}})", type), DataType::Int32, {single(low), single(high)});
  return call("pair_of({0}, {1})", DataType::Int32, {convert(single(low), dtype), convert(single(high), dtype)});
}

}  // namespace nvfuser::kir

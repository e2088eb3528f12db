#include "plan/traffic.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "target/thresholds.h"

namespace nvfuser {
namespace {

Index by_element(const Index& offset, Symbol symbol, int64_t extent, int64_t width) {
  const Index first = Index::symbol(symbol, {0, round_up(extent, width) - width}, width);
  return offset.substitute({{symbol, first + Index::counter("element", width)}});
}

}  // namespace

Traffic::Traffic(const Graph& graph, const Workload& work) : work_(work) {
  int64_t largest = 0;
  const auto add = [&](const Stream& stream, const auto& place) {
    largest = std::max(largest, stream.elements);
    if ((work.rows == 1 || place.mentions(Workload::kRow)) && (work.columns == 1 || place.mentions(Workload::kColumn)))
      streams_.push_back(stream);
  };
  for (const Write& write : work.flow.writes)
    add({&graph[write.node], &write.offset, true, false, graph[write.node].elements()}, write.offset);
  for (ValueId id = 0; id < work.flow.size(); ++id) {
    const Flow& value = work.flow[id];
    draws_ |= value.kind == FlowKind::Apply && graph[value.node].has(Trait::Random);
    if (value.kind != FlowKind::Load) continue;
    Stream stream{&graph[value.node], &value.index, false, std::ranges::count(work.transposed, id) != 0};
    if (const auto table = work.tables.find(id); table != work.tables.end()) {
      for (const PieceTable::Piece& piece : table->second.pieces) stream.elements += graph[piece.tensor].elements();
      add(stream, value);
    } else {
      stream.elements = stream.node->elements();
      add(stream, value.index);
    }
  }
  std::erase_if(streams_,
                [&](const Stream& stream) { return 4 * stream.elements < smaller(work.rows * work.columns, largest); });
  if (streams_.empty()) widest_ = 4;
  std::map<ValueId, int> passes_using;
  std::map<NodeId, size_t> first_passes;
  // A pass finds in the cache what it reads, at another place, of an earlier pass's tensor, as a rotation does.
  std::set<const Index*> cached;
  for (size_t number = 0; const std::vector<ValueId>& pass : work.passes()) {
    for (const ValueId load : work.element_loads(pass)) {
      const Flow& value = work.flow[load];
      const bool follows = first_passes.emplace(value.node, number).first->second < number;
      const int uses = ++passes_using[load];
      if (uses == 1 && follows) cached.insert(&value.index);
      if (uses == 2) kept_bytes_ += dataTypeSize(value.dtype);
    }
    ++number;
  }
  for (const Stream& stream : streams_) {
    widest_ = std::max<int64_t>(widest_, dataTypeSize(stream.node->dtype));
    read_bytes_ += stream.is_write || cached.contains(stream.offset) ? 0 : dataTypeSize(stream.node->dtype);
  }
}

int64_t Traffic::distinct_bytes() const {
  std::set<const Node*> tensors;
  int64_t bytes = 0;
  for (const Stream& stream : streams_)
    bytes += tensors.insert(stream.node).second ? dataTypeSize(stream.node->dtype) : 0;
  return bytes;
}

bool Traffic::suits_vectors(Symbol symbol, int64_t extent, int64_t width, bool of_transposed) const {
  int64_t balance = 0;
  for (const Stream& stream : streams_) {
    Index offset = by_element(*stream.offset, symbol, extent, width);
    if (stream.is_transposed != of_transposed || !offset.mentions("element")) continue;
    const int64_t bytes = dataTypeSize(stream.node->dtype);
    // Neighbours that share an element, as packed ones do, need a shorter vector between them.
    const int64_t sharing = of_transposed ? 1 : elements_sharing(offset, "element", width);
    const int64_t moved = width / sharing;
    if (sharing > 1) offset = offset.substitute({{"element", Index::counter("element", moved) * sharing}});
    // A load that is only misaligned can still be a vector, at twice the cost. Down columns, single words are quicker.
    const bool is_down_columns = !work_.is_pointwise && !work_.columns_are_inner;
    const bool can_shift = !stream.is_write && !of_transposed && (bytes < 4 || !is_down_columns) &&
                           is_contiguous(offset, "element", moved) &&
                           extent >= fitted::kLongVectorRun * width * (is_down_columns ? 2 : 1);
    if (vector_width(offset, "element", moved, stream.node->alignment / bytes) == moved) {
      balance += bytes;
    } else if (!can_shift) {
      balance -= stream.is_write ? 2 * bytes : bytes;
    }
  }
  return balance >= 0;
}

int64_t Traffic::best_width(Symbol symbol, int64_t extent, bool of_transposed) const {
  // Eight elements fill a word of the narrowest result. No vector is partial, since its elements are combined.
  if (work_.least_vector_width > 1)
    return std::max(work_.least_vector_width, std::gcd(extent, std::max<int64_t>(Node::kVectorBytes / widest_, 8)));
  // Narrower vectors of a row would gain too little to be worth another family of kernels.
  const int64_t least = work_.columns_are_inner ? std::max<int64_t>(Node::kVectorBytes / 2 / widest_, 2) : 2;
  for (int64_t width = std::min(Node::kVectorBytes / widest_, floor_pow2(extent)); width >= least; width /= 2) {
    if (suits_vectors(symbol, extent, width, of_transposed)) return width;
  }
  return 1;
}

int64_t Traffic::width_along(Symbol symbol, int64_t extent) const { return best_width(symbol, extent, false); }

int64_t Traffic::transposed_width() const { return best_width(Workload::kRow, work_.rows, true); }

bool Traffic::is_aligned_stream(ValueId load, int64_t row_width, int64_t column_width,
                                const std::optional<Index>& peeled_for) const {
  const Index& offset = work_.flow[load].index;
  const auto stream = std::ranges::find(streams_, &offset, &Stream::offset);
  if (stream == streams_.end()) return false;
  const int64_t width = row_width * column_width;
  const int64_t alignment = stream->node->alignment / dataTypeSize(stream->node->dtype);
  if (peeled_for) return offset == *peeled_for && alignment >= width;
  const Index across_vector = row_width > 1 ? by_element(offset, Workload::kRow, work_.rows, width)
                                            : by_element(offset, Workload::kColumn, work_.columns, width);
  return alignment > 0 && vector_width(across_vector, "element", width, alignment) == width;
}

std::vector<ValueId> Traffic::loads_down_rows() const {
  const auto goes_down = [](const Term& term) {
    const Atom& atom = *term.atom;
    const bool is_low_digit = atom.divisor == 1 && atom.modulus != 0 && atom.of.mentions(Workload::kRow) &&
                              !atom.of.mentions(Workload::kColumn);
    return term.scale == 1 && (atom.symbol == Workload::kRow || is_low_digit);
  };
  std::vector<ValueId> loads;
  for (ValueId id = 0; id < work_.flow.size(); ++id) {
    const Index& offset = work_.flow[id].index;
    if (std::ranges::count(streams_, &offset, &Stream::offset) != 0 && std::ranges::any_of(offset.terms(), goes_down))
      loads.push_back(id);
  }
  return loads;
}

std::optional<int64_t> Traffic::run_in_row() const {
  if (streams_.empty()) return std::nullopt;
  for (const auto& [atom, scale] : streams_.front().offset->terms()) {
    if (scale == 1 && atom->divisor == 1 && atom->modulus != 0 && atom->of.mentions(Workload::kColumn))
      return atom->modulus.value;
  }
  return std::nullopt;
}

bool Traffic::wraps_within(int64_t width) const {
  const auto wraps = [&](const Term& term) {
    return term.atom->divisor == 1 && term.atom->modulus != 0 && term.atom->modulus.value % width != 0;
  };
  return std::ranges::any_of(work_.flow.values, [&](const Flow& value) {
    return value.kind == FlowKind::Load && std::ranges::any_of(value.index.terms(), wraps);
  });
}

std::optional<Index> Traffic::misaligned_rows() const {
  const int64_t width = Node::kVectorBytes / widest_;
  if (work_.least_vector_width > 1) return std::nullopt;
  // Narrow elements are so slow one at a time that rows of them are peeled sooner.
  if (streams_.empty() || work_.columns < (widest_ > 2 ? fitted::kLongVectorRun : fitted::kLongVectorRun / 4) * width)
    return std::nullopt;
  const Stream& main = streams_.front();
  const Index offset = by_element(*main.offset, Workload::kColumn, work_.columns, width);
  bool is_gathered = false;
  main.offset->for_each_symbol(
      [&](const Atom& atom) { is_gathered |= atom.symbol != Workload::kRow && atom.symbol != Workload::kColumn; });
  const bool helps = !is_gathered && main.node->alignment == Node::kVectorBytes &&
                     is_contiguous(*main.offset, Workload::kColumn, work_.columns) &&
                     vector_width(offset, "element", width, width) < width;
  return helps ? std::optional(*main.offset) : std::nullopt;
}

}  // namespace nvfuser

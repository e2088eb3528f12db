#include "lower/piece_lookup.h"

#include <algorithm>

#include "support/require.h"

namespace nvfuser::kir {
namespace {

/// The position, rounded down to a multiple of the grain. That is in the same piece, and may be the same for a vector.
Index coarse_position(const Flow& load, const PieceTable& table, const Substitution& point) {
  const Index position = load.coordinates[0].substitute(point);
  return position.range().min < 0 ? position : position / table.grain * table.grain;
}

}  // namespace

FoundPiece find_piece(Builder& builder, const Flow& load, const PieceTable& table, const Substitution& point) {
  const std::string name = builder.piece_table(table);
  const Index piece = builder.let_computed(
      "piece", call(name + ".find({0})", DataType::Null, {index_value(coarse_position(load, table, point))}),
      {0, table.room() - 1});
  std::string text = name + ".offset<Index>({0}";
  std::vector<Value> operands{index_value(piece)};
  for (const Index& coordinate : std::span(load.coordinates).subspan(1)) {
    text += fmt::format(", {{{}}}", operands.size());
    operands.push_back(index_value(coordinate.substitute(point)));
  }
  const auto terms = load.index.terms();
  const Atom& known =
      *std::ranges::find(terms, PieceTable::kOffset, [](const Term& term) { return term.atom->symbol; })->atom;
  const std::string offset = builder.fresh_name("offset");
  builder.add(Let{offset, call(text + ")", DataType::Null, std::move(operands))});
  return {builder.piece_of(table, piece.as_symbol()), Index::symbol(offset, known.range, known.multiple),
          call(name + ".ends[{0}]", DataType::Null, {index_value(piece)})};
}

bool may_straddle_pieces(const Flow& load, const PieceTable& table, const Substitution& point, Symbol element,
                         int64_t width) {
  const auto varies = [&](const Index& coordinate) { return coordinate.substitute(point).mentions(element); };
  return coarse_position(load, table, point).mentions(element) &&
         is_contiguous(load.coordinates[0].substitute(point), element, width) &&
         std::none_of(load.coordinates.begin() + 1, load.coordinates.end(), varies);
}

}  // namespace nvfuser::kir

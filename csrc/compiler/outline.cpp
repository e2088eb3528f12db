// One list of fields serves both to write a form and to read it. Each struct is taken apart by a structured binding,
// so that a new field does not compile until it is listed.

#include "compiler/outline.h"

#include <algorithm>
#include <cstring>

#include "kernel/cuda_printer.h"
#include "support/require.h"

namespace nvfuser {
namespace {

template <class T, class Plain>
concept Is = std::same_as<std::remove_const_t<T>, Plain>;

/// Its bytes are its value, and it holds no size.
template <class T>
concept Bytes = std::is_scalar_v<T> || Is<T, Symbol>;

void fields(auto& archive, Is<Term> auto& term) {
  auto& [atom, scale] = term;
  archive(atom, scale);
}

void fields(auto& archive, Is<Atom> auto& atom) {
  auto& [symbol, of, flipped, divisor, modulus, range, multiple] = atom;
  archive(symbol, range.min, range.max, multiple);
  if (!atom.is_symbol()) archive(of, flipped, divisor, modulus);
}

void fields(auto& archive, Is<Bound> auto& bound) {
  auto& [index, limit, is_upper] = bound;
  archive(index, limit, is_upper);
}

void fields(auto& archive, Is<Flow> auto& flow) {
  auto& [kind, dtype, node, operands, index, when, gathered, coordinates, neighbours] = flow;
  archive.node(node);
  archive(kind, dtype, operands, index, when, gathered, coordinates, neighbours);
}

void fields(auto& archive, Is<Write> auto& write) {
  auto& [node, value, offset, address, combiner] = write;
  archive.node(node);
  archive(value, offset, address, combiner);
}

void fields(auto& archive, Is<Variation> auto& variation) {
  auto& [by_row, by_column, phase] = variation;
  archive(by_row, by_column, phase);
}

void fields(auto& archive, Is<OnlineSoftmax> auto& softmax) {
  auto& [maximum, sum, term] = softmax;
  archive(maximum, sum, term);
}

void fields(auto& archive, Is<Moments> auto& moments) {
  auto& [of, mean, squares] = moments;
  archive(of, mean, squares);
}

void fields(auto& archive, Is<PieceTable::Piece> auto& piece) {
  auto& [tensor, end, terms] = piece;
  archive.node(tensor);
  archive(end, terms);
}

void fields(auto& archive, Is<PieceTable> auto& table) {
  auto& [cat, pieces, grain] = table;
  archive.node(cat);
  archive(pieces, grain);
}

void fields(auto& archive, Is<Workload> auto& work) {
  auto& [rows, columns, is_pointwise, columns_are_inner, least_vector_width, flow, variations, scan, transposed,
         softmaxes, moments, read_back, row_blocks, tables] = work;
  auto& [values, writes] = flow;
  archive(rows, columns, is_pointwise, columns_are_inner, least_vector_width, values, writes, variations, scan,
          transposed, softmaxes, moments, read_back, row_blocks, tables);
}

void fields(auto& archive, Is<Plan> auto& plan) {
  const auto all = [&](auto&... each) {
    static_assert(sizeof(Plan) == (sizeof(Choices) + ... + sizeof(each)), "a field of Plan is missing here");
    archive(each...);
  };
  all(plan.work, plan.peeled_for, plan.staged_loads, plan.prefetched_loads, plan.kept, plan.shared_bytes);
}

void fields(auto& archive, Is<attributes::Elementwise> auto& elementwise) {
  auto& [op, stays_unrounded, runs_last] = elementwise;
  archive(op, stays_unrounded, runs_last);
}

/// The dataflow has taken the place of a node's operands, maps and axes. A kernel's name still tells a cat from a pad.
void fields(auto& archive, Is<Node> auto& node) {
  archive(node.kind, node.dtype, node.argument, node.alignment);
  archive.count(node.operands);
  switch (node.kind) {
    case NodeKind::Constant:
      return archive.constant(archive.template attributes<attributes::Constant>(node), node.dtype);
    case NodeKind::Elementwise:
      return archive(archive.template attributes<attributes::Elementwise>(node));
    case NodeKind::Reduce:
    case NodeKind::Partial:
    case NodeKind::Scan:
    case NodeKind::VectorReduce:
      return archive(archive.template attributes<attributes::Reduction>(node).op);
    case NodeKind::Scatter:
    case NodeKind::Placed:
      return archive(archive.template attributes<attributes::Scatter>(node).combiner);
    case NodeKind::View: {
      auto& maps = archive.template attributes<attributes::View>(node).maps;
      archive.count(maps);
      return archive.count(maps.back().coordinates);
    }
    default:
      return;
  }
}

class Writer {
 public:
  explicit Writer(Outline& outline) : outline_(outline), words_(outline.form.words) {}

  void operator()(const auto&... each) { (put(each), ...); }
  void node(NodeId id) { put(std::ranges::lower_bound(outline_.nodes, id) - outline_.nodes.begin()); }
  void count(const auto& list) { put(list.size()); }
  template <class T>
  const T& attributes(const Node& node) {
    return node.as<T>();
  }

  void constant(const attributes::Constant& constant, DataType dtype) {
    put(constant.is_dynamic);
    if (constant.is_dynamic) {
      for (const Traced word : kir::words_of(constant.value, dtype)) put(word);
    } else {
      put(constant.value.index());
      std::visit([&](const auto& value) { put_bytes(value); }, constant.value);
    }
  }

 private:
  void put_bytes(const auto& value) {
    std::array<int64_t, ceil_div(sizeof value, 8)> words{};  // NOLINT(bugprone-sizeof-expression)
    std::memcpy(words.data(), &value, sizeof value);         // NOLINT(bugprone-sizeof-expression)
    for (const int64_t word : words) words_.push_back(word);
  }

  /// Being 0, 1 or -1 decides so much that it is part of the form.
  void put(Traced given) {
    const int64_t size = given;
    if (-1 <= size && size <= 1) return put(size);
    const auto found = std::ranges::find(outline_.sizes, size);
    put(2 + (found - outline_.sizes.begin()));
    if (found == outline_.sizes.end()) outline_.sizes.push_back(size);
  }

  void put(Number number) {
    put(number.is_dynamic);
    number.is_dynamic ? put(number.value) : put(static_cast<int64_t>(number.value));
  }

  void put(const Index& index) {
    count(index.terms());
    for (const Term& term : index.terms()) put(term);
    put(index.constant());
  }

  void put(const Condition& condition) { put(condition.bounds()); }
  void put(const std::shared_ptr<const Atom>& atom) { put(*atom); }

  template <class T>
  void put(const std::map<ValueId, T>& map) {
    count(map);
    for (const auto& [key, value] : map) (*this)(key, value);
  }

  template <class T>
  void put(const std::vector<T>& list) {
    count(list);
    for (const T& each : list) put(each);
  }

  template <class T>
  void put(const std::optional<T>& value) {
    put(value.has_value());
    if (value) put(*value);
  }

  template <class T>
  void put(const T& value) {
    if constexpr (Bytes<T>) {
      put_bytes(value);
    } else {
      fields(*this, value);
    }
  }

  Outline& outline_;
  std::vector<int64_t>& words_;
};

class Reader {
 public:
  Reader(std::span<const int64_t> words, std::span<const Traced> sizes) : words_(words), sizes_(sizes) {}

  void operator()(auto&... each) { (get(each), ...); }
  void node(NodeId& id) { id = static_cast<NodeId>(next<int64_t>()); }
  void count(auto& list) { list.resize(next<size_t>()); }
  template <class T>
  T& attributes(Node& node) {
    return node.attributes.emplace<T>();
  }

  void constant(attributes::Constant& constant, DataType /*dtype*/) {
    get(constant.is_dynamic);
    if (constant.is_dynamic) {
      for (Traced& word : constant.words.emplace()) get(word);
    } else {
      const std::array<PolymorphicValue, std::variant_size_v<PolymorphicValue>> kinds = {false, int64_t{}, 0.0,
                                                                                         std::complex<double>()};
      constant.value = *std::ranges::find(kinds, next<size_t>(), &PolymorphicValue::index);
      std::visit([&](auto& value) { get_bytes(value); }, constant.value);
    }
  }

  bool is_at_end() const { return words_.empty(); }

 private:
  template <class T>
  T next() {
    T value{};
    get(value);
    return value;
  }

  void get_bytes(auto& value) {
    std::memcpy(static_cast<void*>(&value), words_.data(), sizeof value);  // NOLINT(bugprone-sizeof-expression)
    words_ = words_.subspan(ceil_div(sizeof value, 8));                    // NOLINT(bugprone-sizeof-expression)
  }

  void get(Traced& size) {
    const auto word = next<int64_t>();
    size = word < 2 ? Traced(word) : sizes_[word - 2];
  }

  void get(Number& number) {
    get(number.is_dynamic);
    number.value = number.is_dynamic ? next<Traced>() : Traced(next<int64_t>());
  }

  void get(Index& index) {
    const auto terms = next<std::vector<Term>>();
    index = Index(terms, next<Number>());
  }

  void get(Condition& condition) { condition = Condition::of_bounds(next<std::vector<Bound>>()); }
  void get(std::shared_ptr<const Atom>& atom) { atom = std::make_shared<const Atom>(next<Atom>()); }

  template <class T>
  void get(std::map<ValueId, T>& map) {
    for (auto left = next<size_t>(); left > 0; --left) get(map[next<ValueId>()]);
  }

  template <class T>
  void get(std::vector<T>& list) {
    count(list);
    for (T& each : list) get(each);
  }

  template <class T>
  void get(std::optional<T>& value) {
    if (next<bool>()) get(value.emplace());
  }

  template <class T>
  void get(T& value) {
    if constexpr (Bytes<T>) {
      get_bytes(value);
    } else {
      fields(*this, value);
    }
  }

  std::span<const int64_t> words_;
  std::span<const Traced> sizes_;
};

}  // namespace

Outline outline_of(const Graph& graph, const Plan& plan) {
  const Dataflow& flow = plan.work.flow;
  Outline outline{.form = {.choices = plan}};  // NOLINT(cppcoreguidelines-slicing)
  outline.nodes.reserve(flow.values.size() + flow.writes.size());
  for (const Flow& value : flow.values) outline.nodes.push_back(value.node);
  for (const Write& write : flow.writes) outline.nodes.push_back(write.node);
  for (const auto& [load, table] : plan.work.tables) {
    outline.nodes.push_back(table.cat);
    for (const PieceTable::Piece& piece : table.pieces) outline.nodes.push_back(piece.tensor);
  }
  std::ranges::sort(outline.nodes);
  outline.nodes.erase(std::ranges::unique(outline.nodes).begin(), outline.nodes.end());
  outline.form.words.reserve(40 * outline.nodes.size());
  Writer writer(outline);
  writer.count(outline.nodes);
  for (const NodeId id : outline.nodes) writer(graph[id]);
  writer(plan);
  return outline;
}

std::pair<Graph, Plan> filled_in(const Outline::Form& form, std::span<const Traced> sizes) {
  std::pair<Graph, Plan> made{{}, Plan{form.choices}};
  Reader reader(form.words, sizes);
  reader(made.first.nodes, made.second);
  NVF_ENSURE(reader.is_at_end());
  return made;
}

}  // namespace nvfuser

#include "kernel/cuda_printer.h"

#include <fmt/args.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <utility>

#include "support/require.h"

namespace nvfuser::kir {
namespace {

template <class T>
ParameterBytes bytes_of(const T& value) {
  ParameterBytes result;
  std::memcpy(result.bytes.data(), &value, sizeof value);
  return result;
}

int64_t shift_for(int64_t divisor, int64_t /*unused*/) {
  return std::bit_width(static_cast<uint64_t>(divisor - 1)) - 1;
}

int64_t with_multiplier(int64_t divisor, int64_t shift) {
  const auto multiplier = static_cast<uint32_t>(ceil_div(int64_t{1} << (32 + shift), divisor));
  return std::bit_cast<int64_t>(std::array{static_cast<uint32_t>(divisor), multiplier});
}

/// What device/indexing.cuh needs to divide by a multiplication and a shift.
Words divisor_words(Traced divisor) {
  const Traced shift = Traced::apply<shift_for>(divisor);
  return {Traced::apply<with_multiplier>(divisor, shift), shift};
}

Parameter fixed_parameter(const Words& words, DataType dtype, int32_t bytes) {
  const Traced::Result low = words[0].as_result();
  const Traced::Result high = words[1].as_result();
  return {.kind = Parameter::Kind::Fixed,
          .dtype = dtype,
          .fixed = bytes_of(std::array{low.value, high.value}),
          .bytes = bytes,
          .steps = {low.step, high.step}};
}

const char* type_name(DataType dtype) { return dtype == DataType::Null ? "Index" : typeInfo(dtype).cuda_name; }

int32_t size_of(DataType dtype) { return static_cast<int32_t>(dataTypeSize(dtype)); }

const char* element_type(const Buffer& buffer) {
  return buffer.record.empty() ? type_name(buffer.dtype) : buffer.record.c_str();
}

std::string real_literal(double value, DataType dtype) {
  const bool is_double = dtype == DataType::Double;
  std::string text;
  if (!std::isfinite(value)) {
    text = fmt::format(fmt::runtime(is_double ? "double({})" : "{}"), std::isnan(value) ? "not_a_number" : "infinity");
  } else {
    text = is_double ? fmt::format("{}", std::abs(value)) : fmt::format("{}", static_cast<float>(std::abs(value)));
    if (text.find_first_of(".e") == std::string::npos) text += ".0";
    if (!is_double) text += 'f';
  }
  return std::signbit(value) ? fmt::format("(-{})", text) : text;
}

std::string literal(const PolymorphicValue& given, DataType dtype) {
  const PolymorphicValue value = convertValue(given, dtype);
  if (const auto* complex = std::get_if<std::complex<double>>(&value)) {
    const DataType part = realType(dtype);
    return fmt::format("make_complex({}, {})", real_literal(complex->real(), part),
                       real_literal(complex->imag(), part));
  }
  if (const auto* real = std::get_if<double>(&value)) return real_literal(*real, dtype);
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    const bool is_lowest = *integer == std::numeric_limits<int64_t>::min();  // its digits alone would overflow
    return fmt::format("{}({})", type_name(dtype), is_lowest ? "1ULL << 63" : std::to_string(*integer));
  }
  return toString(value);
}

/// What limits a thread's registers. CUDA takes either attribute, but not both.
std::string register_limit(const LaunchShape& launch, int64_t maxrregcount) {
  constexpr int64_t kLeastRegisters = 24;
  constexpr int64_t kMostRegisters = 255;
  NVF_REQUIRE(kLeastRegisters <= maxrregcount && maxrregcount <= kMostRegisters,
              "maxrregcount: expected {} to {}, but got {}", kLeastRegisters, kMostRegisters, maxrregcount);
  // Each quarter of an SM has 512 registers for each lane, which its warps take by eights.
  const int64_t threads = std::max(launch.threads, launch.most_threads);
  const int64_t warps = ceil_div(threads, 32) * std::max<int64_t>(launch.blocks_per_sm, 1);
  const int64_t room = std::min(512 / ceil_div(warps, 4) / 8 * 8, kMostRegisters);
  if (maxrregcount < room) return fmt::format("__maxnreg__({})", maxrregcount);
  return fmt::format("__launch_bounds__({}{})", threads,
                     launch.blocks_per_sm ? fmt::format(", {}", launch.blocks_per_sm) : "");
}

class Printer {
 public:
  Printer(const Kernel& kernel, bool has_wide_indices, size_t depth)
      : kernel_(kernel), has_wide_indices_(has_wide_indices), depth_(depth) {}

  /// Its text is only the statements. Returns nothing if an index does not fit in 32 bits, and must.
  std::optional<PrintedKernel> print() && {
    for (const Buffer& buffer : kernel_.buffers) place(buffer);
    if (kernel_.launch.launches > 1)
      add_parameter(fmt::format("const int {}", kLaunchSymbol), {.kind = Parameter::Kind::Launch, .bytes = 4});
    print_block(kernel_.body);
    if (overflows_ && !has_wide_indices_) return std::nullopt;
    result_.name = kernel_.name;
    result_.launch = kernel_.launch;
    result_.text = std::move(body_);
    return std::move(result_);
  }

 private:
  // ---- parameters

  void add_parameter(std::string declaration, Parameter parameter) {
    parameter.declaration = std::move(declaration);
    result_.parameters.push_back(std::move(parameter));
  }

  void place(const Buffer& buffer) {
    const char* type = element_type(buffer);
    const int64_t bytes = round_up(buffer.elements * buffer.fields * dataTypeSize(buffer.dtype), Node::kVectorBytes);
    if (buffer.map) {
      add_parameter(fmt::format("const __grid_constant__ TensorMap {}", buffer.name),
                    {.kind = Parameter::Kind::Tensor, .source = buffer.node, .map = buffer.map});
    } else if (buffer.space == Space::Tensor) {
      if (buffer.node < 0) return;  // a table has its address
      // Pointers are not __restrict__, which would let loads rise above the wait for the previous kernel, or above an
      // in-place store.
      add_parameter(fmt::format("{}{}* {}", buffer.is_output ? "" : "const ", type, buffer.name),
                    {.kind = Parameter::Kind::Tensor, .source = buffer.node, .bytes = sizeof(void*)});
    } else if (buffer.space == Space::Grid) {
      add_parameter(fmt::format("{}* {}", type, buffer.name),
                    {.kind = Parameter::Kind::Workspace, .source = result_.workspace_bytes, .bytes = sizeof(void*)});
      result_.workspace_bytes += bytes;
    } else if (buffer.space != Space::Local) {
      result_.shared_bytes = round_up(result_.shared_bytes, buffer.alignment);
      format_line("{0}* const {1} = {3}_memory<{0}>({2});", type, buffer.name, result_.shared_bytes,
                  buffer.space == Space::Piped || buffer.alignment > Node::kVectorBytes ? "piped" : "shared");
      result_.shared_bytes += bytes;
    }
  }

  /// Uses that agree in role and value share a parameter. Going by value alone would let a coincidence, such as a
  /// square matrix, change the text.
  std::string shared_parameter(std::string_view stem, std::string_view type, std::string_view role,
                               const Words& identity, Parameter parameter) {
    auto& alike = parameter_names_[{stem, type, std::string(role)}];
    for (const auto& [words, name] : alike) {
      if (words[0] == identity[0] && words[1] == identity[1]) return name;
    }
    const std::string& name = alike.emplace_back(identity, fmt::format("{}{}", stem, stem_counts_[stem]++)).second;
    add_parameter(fmt::format("const {} {}", type, name), std::move(parameter));
    return name;
  }

  void check_fits(Traced value) { overflows_ |= magnitude(value) > std::numeric_limits<int32_t>::max(); }

  std::string number(Number given, std::string_view stem, std::string_view role) {
    check_fits(given.value);
    if (!given.is_dynamic) return std::to_string(static_cast<int64_t>(given.value));
    return shared_parameter(stem, "Index", role, {given.value},
                            fixed_parameter({given.value}, DataType::Int, has_wide_indices_ ? 8 : 4));
  }

  std::string divisor(Number given) {
    check_fits(given.value);
    if (!given.is_dynamic || has_wide_indices_ || overflows_) return number(given, "divisor", "");
    return shared_parameter("divisor", "Divisor", "", {given.value},
                            fixed_parameter(divisor_words(given.value), DataType::Int32, 12));
  }

  // ---- expressions

  std::string atom(const Atom& given) {
    std::string text = given.is_symbol() ? format_as(given.symbol) : index(given.of);
    if (given.is_xor()) return fmt::format("(({}) ^ ({}))", text, index(given.flipped));
    if (given.divisor != 1) text = fmt::format("divide({}, {})", text, divisor(given.divisor));
    return given.modulus == 0 ? text : fmt::format("modulo({}, {})", text, divisor(given.modulus));
  }

  std::string index(const Index& given) {
    std::string text;
    Traced most = magnitude(given.constant().value);
    for (const auto& [part, scale] : given.terms()) {
      most += magnitude(scale.value) * larger(magnitude(part->range.min), magnitude(part->range.max));
      const std::string name = atom(*part);
      text.append(text.empty() ? "" : " + ").append(name);
      if (scale != 1) text.append(" * ").append(number(scale, "stride", name));
    }
    check_fits(most);
    if (text.empty()) return number(given.constant(), "offset", "");
    return given.constant() == 0 ? text : text + " + " + number(given.constant(), "offset", "");
  }

  std::string condition(const Condition& given) {
    std::string text;
    for (const Bound& bound : given.bounds()) {
      const std::string_view role = bound.index.is_constant() ? "" : bound.index.terms()[0].atom->symbol.name();
      const std::string left = index(bound.index);
      text.append(text.empty() ? "" : " && ").append(left).append(bound.is_upper ? " < " : " >= ");
      text.append(number(bound.limit, "extent", role));
    }
    return text.empty() ? "true" : text;
  }

  const std::string& name(BufferId buffer) const { return kernel_.buffers[buffer].name; }

  std::string value(const Value& given) {
    switch (given.kind) {
      case Value::Kind::Constant:
        if (!given.is_dynamic) return literal(given.constant, given.dtype);
        return shared_parameter("constant", type_name(given.dtype), "", given.words,
                                fixed_parameter(given.words, given.dtype, size_of(given.dtype)));
      case Value::Kind::Argument:
        return shared_parameter("scalar", type_name(given.dtype), "", {given.argument},
                                {.kind = Parameter::Kind::Scalar,
                                 .source = given.argument,
                                 .dtype = given.dtype,
                                 .bytes = size_of(given.dtype)});
      case Value::Kind::Variable:
        return given.text;
      case Value::Kind::Index:
        return given.text.empty() ? index(given.index) : number(given.index.constant(), "extent", given.text);
      case Value::Kind::Test:
        return condition(given.condition);
      case Value::Kind::Load:
        return name(given.buffer) + '[' + index(given.index) + ']';
      case Value::Kind::Buffer:
        return given.index == 0 ? name(given.buffer) : fmt::format("{} + {}", name(given.buffer), index(given.index));
      case Value::Kind::Convert:
        return fmt::format("convert<{}>({})", type_name(given.dtype), value(given.operands[0]));
      case Value::Kind::Call: {
        fmt::dynamic_format_arg_store<fmt::format_context> operands;
        operands.reserve(given.operands.size(), 0);
        for (const Value& operand : given.operands) operands.push_back(value(operand));
        return fmt::vformat(given.text, operands);
      }
    }
    NVF_UNREACHABLE();
  }

  // ---- statements

  void line(std::string_view text) { body_.append(2 * depth_, ' ').append(text).push_back('\n'); }

  template <class... Args>
  void format_line(fmt::format_string<Args...> format, Args&&... args) {
    fmt::memory_buffer text;
    fmt::format_to(fmt::appender(text), format, std::forward<Args>(args)...);
    line(std::string_view(text.data(), text.size()));
  }

  void print_block(const Block& block) {
    for (const Statement& statement : block) std::visit([&](const auto& node) { print(node); }, statement.node);
  }

  void print_nested(const Block& block) {
    ++depth_;
    print_block(block);
    --depth_;
  }

  void print(const Declare& declare) {
    const Buffer& buffer = kernel_.buffers[declare.buffer];
    format_line(fmt::runtime(buffer.is_packed ? "Packed<{0}, {2}> {1}{3};" : "{0} {1}[{2}]{3};"), element_type(buffer),
                buffer.name, buffer.elements, declare.is_zeroed ? " = {}" : "");
  }

  void print(const Let& let) { format_line("const {} {} = {};", type_name(let.dtype), let.name, value(let.value)); }

  void print(const Store& store) {
    const std::string at = index(store.index);
    format_line(fmt::runtime(kernel_.buffers[store.buffer].is_packed ? "{}.set({}, {});" : "{}[{}] = {};"),
                name(store.buffer), at, value(store.value));
  }

  void print(const VectorCopy& copy) {
    const std::string address = fmt::format("&{}[{}]", name(copy.tensor), index(copy.tensor_index));
    constexpr std::array kinds = {"", ", Ragged", ", Shifted", ", ReadOnce"};
    format_line("{}_vector<{}{}>({}, {}, {});", copy.is_store ? "store" : "load", copy.width,
                kinds[static_cast<size_t>(copy.kind)], address, name(copy.local), index(copy.local_index));
  }

  void print(const Evaluate& evaluate) { line(value(evaluate.call) + ";"); }

  void print(const Prefetch& asked) { format_line("prefetch(&{}[{}]);", name(asked.tensor), index(asked.index)); }
  void print(Barrier barrier) {
    line(barrier.threads ? fmt::format("role_sync<{}>();", barrier.threads) : "block_sync();");
  }
  void print(ClusterArrive /*arrive*/) { line("cluster_announce_start();"); }
  void print(ClusterWait /*wait*/) { line("cluster_wait();"); }
  void print(MbarrierInit init) { format_line("init_mbarriers({});", name(init.buffer)); }
  void print(CommitGroup commit) { line(name(commit.queue) + "->close_group();"); }
  void print(WaitGroup wait) { format_line("{}->wait_for_all_but<{}>();", name(wait.queue), wait.pending); }
  void print(WaitForPreviousKernel) { format_line("wait_for_previous_kernel();"); }
  void print(AdmitNextKernel) { format_line("admit_next_kernel();"); }
  void print(Return /*end*/) { line("return;"); }

  void print(const AsyncCopy& copy) {
    const std::string to = value(copy.to);  // parameters are numbered in the order that they are met
    format_line("{}->request<{}>({}, {});", name(copy.queue), copy.bytes, to, value(copy.from));
  }

  void print(WgmmaFence fence) { line(name(fence.queue) + "->fence();"); }
  void print(SetRegisters change) { format_line("set_registers<{}, {}>();", change.from, change.to); }

  void print(ProxyFence /*fence*/) { line("fence_async_proxy();"); }

  std::string coordinates(const std::vector<Index>& corner) {
    std::string text;
    for (const Index& coordinate : corner) text.append(text.empty() ? "{" : ", ").append(index(coordinate));
    return text + '}';
  }

  void print(const TensorCopy& copy) {
    const std::string corner = coordinates(copy.corner);
    const std::string offset = index(copy.offset);
    format_line("copy_box<{}>(&{}[{}], {}, {}, &{}[{}]);", copy.is_multicast ? kernel_.launch.cluster : 1,
                name(copy.to), offset, name(copy.tensor), corner, name(copy.mbarriers), index(copy.which));
  }

  void print(const TensorStore& store) {
    const std::string corner = coordinates(store.corner);
    format_line("{}->store_box({}, {}, &{}[{}]);", name(store.queue), name(store.tensor), corner, name(store.from),
                index(store.offset));
  }

  void print(const Mbarrier& mbarrier) {
    constexpr std::array functions = {"init_mbarrier", "arrive_at", "arrive_in_block",
                                      "expect_bytes",  "add_bytes", "wait_for_phase"};
    const std::string which = index(mbarrier.which);
    format_line("{}(&{}[{}]{});", functions[static_cast<size_t>(mbarrier.kind)], name(mbarrier.buffer), which,
                mbarrier.kind == Mbarrier::Kind::Arrive ? "" : ", " + index(mbarrier.operand));
  }

  void print(const Loop& loop) {
    check_fits(loop.end.value + loop.step.value);
    const std::string start = index(loop.start);
    const std::string end = number(loop.end, "extent", "column");
    const std::string counter(loop.counter.name());
    const std::string step = loop.step == 1 ? "++" + counter : counter + " += " + number(loop.step, "stride", counter);
    line(loop.kind == LoopKind::Serial ? "#pragma unroll 1" : "#pragma unroll");
    format_line("for (Index {0} = {1}; {0} < {2}; {3}) {{", counter, start, end, step);
    print_nested(loop.body);
    line("}");
  }

  void print(const If& branch) {
    format_line("if ({}) {{", condition(branch.condition));
    print_nested(branch.body);
    if (!branch.otherwise.empty()) {
      line("} else {");
      print_nested(branch.otherwise);
    }
    line("}");
  }

  const Kernel& kernel_;
  bool has_wide_indices_;
  bool overflows_ = false;
  PrintedKernel result_;
  std::map<std::tuple<std::string_view, std::string_view, std::string>, std::vector<std::pair<Words, std::string>>>
      parameter_names_;
  std::map<std::string_view, int> stem_counts_;
  std::string body_;
  size_t depth_;
};

/// Appends the parameters that fill the kernel's tables, and returns the definition of their type.
std::string add_tables(const Kernel& kernel, PrintedKernel& printed) {
  std::string text = "struct Tables {\n";
  printed.first_in_table = printed.parameters.size();
  for (size_t number = 0; const auto& [dtype, table] : kernel.tables) {
    const int64_t room = table.room();
    const int64_t tensors = std::ssize(printed.table);
    const int64_t ends = tensors + room * int64_t{sizeof(void*)};
    printed.table.resize(tensors + table.bytes());
    const std::vector<int32_t> beyond(room, std::numeric_limits<int32_t>::max());
    std::memcpy(&printed.table[ends], beyond.data(), room * sizeof(int32_t));
    const auto add = [&](Parameter parameter, std::string_view member, int64_t start, int64_t place) {
      parameter.declaration = fmt::format("{}.{}[{}]", table_name(number), member, place);
      parameter.offset = static_cast<int32_t>(start + place * parameter.bytes);
      printed.parameters.push_back(std::move(parameter));
    };
    for (int64_t place = 0; const PieceTable::Piece& piece : table.pieces) {
      add({.kind = Parameter::Kind::Tensor, .source = piece.tensor, .bytes = sizeof(void*)}, "tensors", tensors, place);
      add(fixed_parameter({piece.end}, DataType::Int32, 4), "ends", ends, place);
      for (int64_t term = 0; term < table.terms(); ++term) {
        add(fixed_parameter({piece.terms[term]}, DataType::Int32, 4), fmt::format("terms[{}]", term),
            ends + (1 + term) * room * 4, place);
      }
      ++place;
    }
    text += fmt::format("  Pieces<{}, {}, {}> cat{};\n", type_name(dtype), room, table.terms(), number++);
  }
  return text + fmt::format("}};\nstatic_assert(sizeof(Tables) == {});\n\n", printed.table.size());
}

}  // namespace

ParameterBytes encode(const PolymorphicValue& value, DataType dtype) {
  static_assert(std::endian::native == std::endian::little, "narrow integers are read from the front of wide ones");
  const PolymorphicValue converted = convertValue(value, dtype);
  if (dtype == DataType::Float) return bytes_of(static_cast<float>(std::get<double>(converted)));
  if (dtype == DataType::ComplexFloat) return bytes_of(std::complex<float>(std::get<std::complex<double>>(converted)));
  return std::visit([](const auto& number) { return bytes_of(number); }, converted);
}

Words words_of(const PolymorphicValue& value, DataType dtype) {
  const auto [low, high] = std::bit_cast<std::array<int64_t, 2>>(encode(value, dtype));
  return {low, high};
}

PrintedKernel print_cuda(const Kernel& kernel, const CompileParams& params) {
  const DataType index_type = params.index_type.value_or(DataType::Null);
  NVF_REQUIRE(index_type == DataType::Null || index_type == DataType::Int32 || index_type == DataType::Int,
              "index_type: expected Int32 or Int, but got {}", index_type);
  std::optional<PrintedKernel> printed = Printer(kernel, index_type == DataType::Int, 1).print();
  NVF_REQUIRE(printed || index_type != DataType::Int32, "index_type: these tensors are too large for Int32");
  const bool is_wide = !printed || index_type == DataType::Int;
  if (!printed) printed = Printer(kernel, true, 1).print();
  NVF_ENSURE(printed);
  std::string arguments;
  for (const char* separator = ""; const Parameter& parameter : printed->parameters)
    arguments.append(std::exchange(separator, ",\n    ")).append(parameter.declaration);
  std::string types;
  if (!kernel.tables.empty()) {
    arguments += ",\n    const __grid_constant__ Tables tables";
    types = add_tables(kernel, *printed);
  }
  printed->text = fmt::format("using Index = {};\n\n{}{}(\n    {}) {{\n{}}}\n", is_wide ? "int64" : "int", types,
                              print_heading(kernel.name, kernel.launch, params), arguments, printed->text);
  return std::move(*printed);
}

std::optional<PrintedKernel> print_statements(const Kernel& kernel) {
  return kernel.tables.empty() ? Printer(kernel, false, 2).print() : std::nullopt;
}

std::string print_heading(std::string_view name, const LaunchShape& launch, const CompileParams& params) {
  return fmt::format("extern \"C\" __global__ void {} {}", register_limit(launch, params.maxrregcount), name);
}

}  // namespace nvfuser::kir

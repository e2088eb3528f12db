#include "ir/type.h"

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <ostream>

#include "support/require.h"

namespace nvfuser {
namespace {

std::complex<double> as_complex(const PolymorphicValue& value) {
  if (const auto* complex = std::get_if<std::complex<double>>(&value)) return *complex;
  if (const auto* real = std::get_if<double>(&value)) return *real;
  if (const auto* integer = std::get_if<int64_t>(&value)) return static_cast<double>(*integer);
  return std::get<bool>(value) ? 1.0 : 0.0;
}

int64_t as_integer(const PolymorphicValue& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return *integer;
  const double real = as_complex(value).real();
  return std::abs(real) < 0x1p63 ? static_cast<int64_t>(real) : std::numeric_limits<int64_t>::min();
}

int64_t wrap_to(int64_t value, DataType type) {
  const int unused_bits = 64 - 8 * dataTypeSize(type);
  return type == DataType::Byte ? value & 0xff : (value << unused_bits) >> unused_bits;
}

double round_to(double value, DataType type) {
  return realType(type) == DataType::Double ? value : static_cast<float>(value);
}

}  // namespace

const std::vector<DataTypeInfo>& dataTypes() {
  using enum DataType;
  static const std::vector<DataTypeInfo> table = {
      {Bool, "Bool", "bool", "bool", TypeKind::Boolean, 1},
      {Byte, "Byte", "uint8", "uint8", TypeKind::Integer, 1},
      {Char, "Char", "int8", "int8", TypeKind::Integer, 1},
      {Short, "Short", "int16", "short", TypeKind::Integer, 2},
      {Int32, "Int32", "int32", "int", TypeKind::Integer, 4},
      {Int, "Int", "int64", "int64", TypeKind::Integer, 8},
      {UInt64, "UInt64", "uint64", "uint64", TypeKind::Integer, 8},
      {Float4_e2m1fn, "Float4_e2m1fn", "float4_e2m1fn_x2", "Float4E2M1", TypeKind::Floating, 1},
      {Float8_e4m3fn, "Float8_e4m3fn", "float8_e4m3fn", "Float8E4M3", TypeKind::Floating, 1},
      {Float8_e5m2, "Float8_e5m2", "float8_e5m2", "Float8E5M2", TypeKind::Floating, 1},
      {Float8_e8m0fnu, "Float8_e8m0fnu", "float8_e8m0fnu", "Float8E8M0", TypeKind::Floating, 1},
      {Half, "Half", "float16", "Half", TypeKind::Floating, 2},
      {BFloat16, "BFloat16", "bfloat16", "BFloat16", TypeKind::Floating, 2},
      {Float, "Float", "float32", "float", TypeKind::Floating, 4},
      {Double, "Double", "float64", "double", TypeKind::Floating, 8},
      {ComplexFloat, "ComplexFloat", "complex64", "Complex<float>", TypeKind::Complex, 8},
      {ComplexDouble, "ComplexDouble", "complex128", "Complex<double>", TypeKind::Complex, 16},
      {Float4_e2m1fn_x2, "Float4_e2m1fn_x2", "float4_e2m1fn_x2", "uint8", TypeKind::Integer, 1},
  };
  return table;
}

const DataTypeInfo& typeInfo(DataType type) {
  NVF_REQUIRE(type != DataType::Null, "expected a data type, but got DataType.Null");
  NVF_REQUIRE(type < DataType::Null, "there is no data type with the number {}", static_cast<int>(type));
  return dataTypes()[static_cast<size_t>(type)];
}

DataType realType(DataType type) {
  if (type == DataType::ComplexFloat) return DataType::Float;
  return type == DataType::ComplexDouble ? DataType::Double : type;
}

DataType widestType(TypeKind kind) {
  constexpr std::array widest = {DataType::Bool, DataType::Int, DataType::Double, DataType::ComplexDouble};
  return widest[static_cast<size_t>(kind)];
}

PolymorphicValue convertValue(const PolymorphicValue& value, DataType type) {
  switch (kindOf(type)) {
    case TypeKind::Boolean:
      return as_complex(value) != 0.0;
    case TypeKind::Integer:
      return wrap_to(as_integer(value), type);
    case TypeKind::Floating:
      // By way of double, a large integer would be rounded twice.
      if (kindOf(value) == TypeKind::Integer && type != DataType::Double) {
        return static_cast<double>(static_cast<float>(std::get<int64_t>(value)));
      }
      return round_to(as_complex(value).real(), type);
    case TypeKind::Complex:
      return std::complex(round_to(as_complex(value).real(), type), round_to(as_complex(value).imag(), type));
  }
  NVF_UNREACHABLE();
}

bool sameBits(const PolymorphicValue& a, const PolymorphicValue& b) {
  if (a.index() != b.index()) return false;
  if (kindOf(a) < TypeKind::Floating) return a == b;
  using Bits = std::array<uint64_t, 2>;
  return std::bit_cast<Bits>(as_complex(a)) == std::bit_cast<Bits>(as_complex(b));
}

std::string toString(const PolymorphicValue& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "true" : "false";
  if (const auto* integer = std::get_if<int64_t>(&value)) return std::to_string(*integer);
  const std::complex<double> number = as_complex(value);
  if (kindOf(value) == TypeKind::Floating) return fmt::format("{:#}", number.real());
  return fmt::format("({}{:+}j)", number.real(), number.imag());
}

const char* format_as(ParallelType type) {
  constexpr std::array names = {"Serial", "Unroll",   "Vectorize", "TIDx", "TIDy", "TIDz", "BIDx", "BIDy",
                                "BIDz",   "Unswitch", "Mma",       "Bulk", "DIDx", "DIDy", "DIDz", "Stream"};
  return names[static_cast<size_t>(type)];
}

std::ostream& operator<<(std::ostream& os, DataType type) { return os << format_as(type); }

std::ostream& operator<<(std::ostream& os, IterType type) {
  return os << std::array{"Iteration", "Reduction", "Broadcast", "Symbolic"}[static_cast<size_t>(type)];
}

std::ostream& operator<<(std::ostream& os, ParallelType type) { return os << format_as(type); }

std::ostream& operator<<(std::ostream& os, MemoryType type) {
  return os << std::array{"Local", "Shared", "Global", "Tensor", "Symmetric"}[static_cast<size_t>(type)];
}

}  // namespace nvfuser

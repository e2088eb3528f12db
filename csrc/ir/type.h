#pragma once

#include <complex>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <variant>
#include <vector>

namespace nvfuser {

enum class DataType : uint8_t {
  Bool,
  Byte,
  Char,
  Short,
  Int32,
  Int,
  UInt64,
  /// Arguments and results hold two of these in each byte; see ir/packing.h. Between kernels each has a byte.
  Float4_e2m1fn,
  Float8_e4m3fn,
  Float8_e5m2,
  Float8_e8m0fnu,
  Half,
  BFloat16,
  Float,
  Double,
  ComplexFloat,
  ComplexDouble,
  /// Such a byte, with the even element in its low half. A value that is given this type has Float4_e2m1fn.
  Float4_e2m1fn_x2,
  Null,
  /// The type of sizes.
  Index = Int,
};

/// The kinds are in promotion order.
enum class TypeKind : uint8_t { Boolean, Integer, Floating, Complex };

struct DataTypeInfo {
  DataType type;
  const char* name;
  const char* torch_name;
  const char* cuda_name;
  TypeKind kind;
  int bytes;
};

/// Every type before Null.
const std::vector<DataTypeInfo>& dataTypes();
const DataTypeInfo& typeInfo(DataType type);
inline const char* format_as(DataType type) { return type == DataType::Null ? "Null" : typeInfo(type).name; }
inline TypeKind kindOf(DataType type) { return typeInfo(type).kind; }
inline int dataTypeSize(DataType type) { return typeInfo(type).bytes; }

/// Floating types that are only stored: arithmetic on them happens in Float.
inline bool isNarrowFloat(DataType type) { return kindOf(type) == TypeKind::Floating && dataTypeSize(type) < 4; }
inline DataType computeType(DataType type) { return isNarrowFloat(type) ? DataType::Float : type; }
/// The type of each number in an element. Only Float4_e2m1fn_x2 has more than one.
inline DataType unpackedType(DataType type) {
  return type == DataType::Float4_e2m1fn_x2 ? DataType::Float4_e2m1fn : type;
}
/// The type of a complex number's parts; any other type is its own.
DataType realType(DataType type);

/// A scalar at the widest type of its kind. Alternatives are in the order of TypeKind.
using PolymorphicValue = std::variant<bool, int64_t, double, std::complex<double>>;

inline TypeKind kindOf(const PolymorphicValue& value) { return static_cast<TypeKind>(value.index()); }
DataType widestType(TypeKind kind);
/// Rounds or wraps as a cast does. Narrow floats are rounded only as far as Float.
PolymorphicValue convertValue(const PolymorphicValue& value, DataType type);
/// Unlike ==, tells 0.0 from -0.0 and finds NaN equal to itself.
bool sameBits(const PolymorphicValue& a, const PolymorphicValue& b);
std::string toString(const PolymorphicValue& value);

enum class IterType : uint8_t {
  Iteration,
  Reduction,
  Broadcast,
  /// It is sized at run time, and is a broadcast axis if that size is 1.
  Symbolic,
};

enum class ParallelType : uint8_t {
  Serial,
  Unroll,
  Vectorize,
  TIDx,
  TIDy,
  TIDz,
  BIDx,
  BIDy,
  BIDz,
  /// It is the same as Serial: tests leave every loop that they do not depend on.
  Unswitch,
  Mma,   // no op that a user can schedule has such an axis
  Bulk,  // an axis of the tile that one TMA instruction moves
  // The DIDs are a device mesh's. Only Python runs them, or a loop over streams.
  DIDx,
  DIDy,
  DIDz,
  Stream,
};

const char* format_as(ParallelType type);
constexpr bool isParallelTypeThreadDim(ParallelType type) {
  return ParallelType::TIDx <= type && type <= ParallelType::TIDz;
}
constexpr bool isParallelTypeBlockDim(ParallelType type) {
  return ParallelType::BIDx <= type && type <= ParallelType::BIDz;
}
/// Whether it is a thread or a block index.
constexpr bool isParallelTypeThread(ParallelType type) {
  return isParallelTypeThreadDim(type) || isParallelTypeBlockDim(type);
}

/// `setMemoryType` refuses the last two.
enum class MemoryType : uint8_t { Local, Shared, Global, Tensor, Symmetric };

/// How a cache is filled. CpAsync is accepted and copies as Set does.
enum class LoadStoreOpType : uint8_t { Set, LdMatrix, CpAsync, CpAsyncBulkTensorTile };

/// These are accepted, and have no effect.
enum class CacheOp : uint8_t { Unspecified, AllLevels, Streaming, Global };

enum class SwizzleType : uint8_t { NoSwizzle, XOR, CyclicShift };

std::ostream& operator<<(std::ostream& os, DataType type);
std::ostream& operator<<(std::ostream& os, IterType type);
std::ostream& operator<<(std::ostream& os, ParallelType type);
std::ostream& operator<<(std::ostream& os, MemoryType type);

}  // namespace nvfuser

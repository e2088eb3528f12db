#pragma once

#include <c10/core/ScalarType.h>

#include <utility>

#include "aten/string_abi.h"
#include "ir/type.h"
#include "support/exceptions.h"

namespace nvfuser {
namespace detail {

inline constexpr std::pair<DataType, c10::ScalarType> kAtenTypes[] = {
    {DataType::Float, c10::ScalarType::Float},
    {DataType::BFloat16, c10::ScalarType::BFloat16},
    {DataType::Half, c10::ScalarType::Half},
    {DataType::Double, c10::ScalarType::Double},
    {DataType::Int, c10::ScalarType::Long},
    {DataType::Int32, c10::ScalarType::Int},
    {DataType::Short, c10::ScalarType::Short},
    {DataType::Char, c10::ScalarType::Char},
    {DataType::Byte, c10::ScalarType::Byte},
    {DataType::UInt64, c10::ScalarType::UInt64},
    {DataType::Bool, c10::ScalarType::Bool},
    {DataType::Float8_e4m3fn, c10::ScalarType::Float8_e4m3fn},
    {DataType::Float8_e5m2, c10::ScalarType::Float8_e5m2},
    {DataType::Float8_e8m0fnu, c10::ScalarType::Float8_e8m0fnu},
    {DataType::Float4_e2m1fn_x2, c10::ScalarType::Float4_e2m1fn_x2},
    {DataType::Float4_e2m1fn, c10::ScalarType::Float4_e2m1fn_x2},
    {DataType::ComplexFloat, c10::ScalarType::ComplexFloat},
    {DataType::ComplexDouble, c10::ScalarType::ComplexDouble},
};

}  // namespace detail

inline DataType aten_to_data_type(c10::ScalarType type) {
  for (const auto& [ours, theirs] : detail::kAtenTypes) {
    if (theirs == type) return ours;
  }
  throw Error(std::string("nvfuser has no data type for torch's ") + c10::toString(type));
}

inline c10::ScalarType data_type_to_aten(DataType type) {
  for (const auto& [ours, theirs] : detail::kAtenTypes) {
    if (ours == type) return theirs;
  }
  throw Error(std::string("torch has no data type for ") + format_as(type));
}

}  // namespace nvfuser

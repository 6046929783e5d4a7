// Element types and reduction operators, with their spellings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace gradwire {

enum class DType : std::uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kUInt8,
  kInt16,
  kInt32,
  kInt64,
  kBool,
};

/// On bool, sum and max mean "any", min and product mean "all". An integer average rounds down.
enum class ReduceOp : std::uint8_t { kSum, kAverage, kMin, kMax, kProduct };

constexpr std::size_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat64:
    case DType::kInt64:
      return 8;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kFloat16:
    case DType::kBFloat16:
    case DType::kInt16:
      return 2;
    default:
      return 1;
  }
}

constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

constexpr bool is_floating(DType dtype) {
  return is_half(dtype) || dtype == DType::kFloat32 || dtype == DType::kFloat64;
}

/// The DType of a built-in arithmetic type.
template <class T>
constexpr DType dtype_of() = delete;
// clang-format off
template <> constexpr DType dtype_of<float>() { return DType::kFloat32; }
template <> constexpr DType dtype_of<double>() { return DType::kFloat64; }
template <> constexpr DType dtype_of<std::int8_t>() { return DType::kInt8; }
template <> constexpr DType dtype_of<std::uint8_t>() { return DType::kUInt8; }
template <> constexpr DType dtype_of<std::int16_t>() { return DType::kInt16; }
template <> constexpr DType dtype_of<std::int32_t>() { return DType::kInt32; }
template <> constexpr DType dtype_of<std::int64_t>() { return DType::kInt64; }
template <> constexpr DType dtype_of<bool>() { return DType::kBool; }
// clang-format on

/// "float32", "bfloat16", "bool" and so on, as NumPy and PyTorch spell them.
std::string_view to_string(DType dtype);
/// "sum", "average", "min", "max" or "product".
std::string_view to_string(ReduceOp op);

/// The inverses of to_string. They throw InvalidArgument with the accepted spellings.
DType parse_dtype(std::string_view text);
ReduceOp parse_reduce_op(std::string_view text);

}  // namespace gradwire

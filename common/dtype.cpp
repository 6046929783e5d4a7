#include "gradwire/dtype.hpp"

#include <array>

#include "common/text.hpp"

namespace gradwire {
namespace {

constexpr std::array<std::string_view, 10> kDTypeNames = {
    "float16", "bfloat16", "float32", "float64", "int8",
    "uint8",   "int16",    "int32",   "int64",   "bool"};
constexpr std::array<std::string_view, 5> kOpNames = {"sum", "average", "min", "max", "product"};

}  // namespace

std::string_view to_string(DType dtype) { return kDTypeNames.at(static_cast<std::size_t>(dtype)); }

std::string_view to_string(ReduceOp op) { return kOpNames.at(static_cast<std::size_t>(op)); }

DType parse_dtype(std::string_view text) {
  return static_cast<DType>(parse_choice("dtype", text, kDTypeNames));
}

ReduceOp parse_reduce_op(std::string_view text) {
  return static_cast<ReduceOp>(parse_choice("op", text, kOpNames));
}

}  // namespace gradwire

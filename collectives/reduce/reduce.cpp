// Routes a reduction to its kernel, and knows each operator's identity.
#include "collectives/reduce/reduce.hpp"

#include <cstring>
#include <limits>

#include "collectives/reduce/kernels.hpp"
#include "common/half.hpp"

namespace gradwire {
namespace {

template <class T>
T identity(ReduceOp op) {
  using Limits = std::numeric_limits<T>;
  if (op == ReduceOp::kProduct) return T{1};
  if constexpr (Limits::has_infinity) {
    if (op == ReduceOp::kMin) return Limits::infinity();
    // +0 would turn a sum of -0 into +0.
    return op == ReduceOp::kMax ? -Limits::infinity() : -T{0};
  } else {
    if (op == ReduceOp::kMin) return Limits::max();
    return op == ReduceOp::kMax ? Limits::min() : T{0};
  }
}

template <class T>
void fill(T value, std::size_t count, std::byte* output) {
  for (std::size_t i = 0; i < count; ++i) std::memcpy(output + i * sizeof(T), &value, sizeof(T));
}

}  // namespace

void reduce(const ReduceStep& step, std::span<const std::byte* const> inputs, std::size_t count,
            std::byte* output, std::byte* second_output) {
  const ReduceBuffers buffers{inputs, count, output, second_output};
  if (is_floating(step.input_type)) {
    reduce_floating(step, buffers);
  } else {
    reduce_integers(step, buffers);
  }
}

void fill_identity(ReduceOp op, DType dtype, std::size_t count, std::byte* output) {
  switch (dtype) {
    case DType::kFloat16:
      return fill(float_to_float16(identity<float>(op)), count, output);
    case DType::kBFloat16:
      return fill(float_to_bfloat16(identity<float>(op)), count, output);
    case DType::kFloat32:
      return fill(identity<float>(op), count, output);
    case DType::kFloat64:
      return fill(identity<double>(op), count, output);
    case DType::kInt8:
      return fill(identity<std::int8_t>(op), count, output);
    case DType::kUInt8:
      return fill(identity<std::uint8_t>(op), count, output);
    case DType::kInt16:
      return fill(identity<std::int16_t>(op), count, output);
    case DType::kInt32:
      return fill(identity<std::int32_t>(op), count, output);
    case DType::kInt64:
      return fill(identity<std::int64_t>(op), count, output);
    case DType::kBool:
      return fill(identity<bool>(op), count, output);
  }
}

}  // namespace gradwire

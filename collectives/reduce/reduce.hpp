// The element-wise reduction behind every dense collective. Each SIMD level gives the same bits,
// and so does every way of cutting a tensor into calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "gradwire/dtype.hpp"

namespace gradwire {

/// What partial results are held in: float32 for the half types, int64 for an integer average,
/// and otherwise the type itself.
constexpr DType accumulator_type(DType dtype, ReduceOp op) {
  if (is_half(dtype)) return DType::kFloat32;
  return op == ReduceOp::kAverage && !is_floating(dtype) ? DType::kInt64 : dtype;
}

/// out = postscale * ((prescale * in[0] op prescale * in[1] op ...) / divisor), left to right, in
/// the accumulator type, with no fused multiply-add, and rounded once (to nearest even) into
/// `output_type`. kAverage adds like kSum: its caller sets the divisor.
///
/// Integer sums and products wrap, integer division rounds down, and integers ignore the scales.
/// Min and max propagate NaN. Any byte but zero is a true bool; the output holds 0 or 1.
struct ReduceStep {
  ReduceOp op = ReduceOp::kSum;
  /// Each is the tensor's type, or its accumulator type.
  DType input_type = DType::kFloat32;
  DType output_type = DType::kFloat32;
  double prescale = 1;
  double postscale = 1;
  std::int64_t divisor = 1;
};

/// Reduces `count` elements of one or more `inputs` into `output`, and into `second_output` too
/// unless that is null. An output may be one of the inputs, if their types are the same.
void reduce(const ReduceStep& step, std::span<const std::byte* const> inputs, std::size_t count,
            std::byte* output, std::byte* second_output = nullptr);

/// Fills `output` with the value that leaves any other unchanged under `op`.
void fill_identity(ReduceOp op, DType dtype, std::size_t count, std::byte* output);

/// The instruction set that the kernels run on here, such as "AVX2".
std::string_view simd_level();

}  // namespace gradwire

// What a reduction computes, and the kernel step for each level of its sum.
#pragma once

#include <cstddef>
#include <cstdint>

#include "collectives/reduce/reduce.hpp"

namespace gradwire {

struct Reduction {
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  double prescale = 1;
  double postscale = 1;
  std::int64_t divisor = 1;

  [[nodiscard]] DType partial_type() const { return accumulator_type(dtype, op); }

  /// From ranks' values to a partial result.
  [[nodiscard]] ReduceStep first_step() const {
    return {.op = op, .input_type = dtype, .output_type = partial_type(), .prescale = prescale};
  }
  /// To the result, from partial results or else from ranks' values.
  [[nodiscard]] ReduceStep last_step(bool from_partials) const {
    return {.op = op,
            .input_type = from_partials ? partial_type() : dtype,
            .output_type = dtype,
            .prescale = from_partials ? 1 : prescale,
            .postscale = postscale,
            .divisor = divisor};
  }
};

/// A run of elements to reduce. `input` and `output` are the same or apart.
struct DenseRun {
  /// Null on a rank that has joined, and so adds nothing.
  const std::byte* input = nullptr;
  /// Null where the result is not wanted.
  std::byte* output = nullptr;
  std::size_t count = 0;
  /// Whether the transport may touch them: see TensorView::owner.
  bool owned = false;
  /// Whether its tensor is so large that the result will leave the cache before it is read.
  bool outgrows_cache = false;
};

}  // namespace gradwire

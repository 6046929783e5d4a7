// What a norm needs of a tensor on the host: the sum of its squares, or its sketch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gradwire/dtype.hpp"

namespace gradwire {

/// Adds in float64, in an order that depends on `count` alone. `dtype` is floating-point.
double sum_of_squares(const std::byte* values, DType dtype, std::size_t count);

/// See compression/format/sketch.hpp. `dtype` is float32 or a half type.
void add_to_sketch(float* sketch, const std::byte* values, DType dtype, std::size_t count,
                   std::uint64_t seed);

}  // namespace gradwire

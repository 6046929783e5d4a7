// Reads and writes elements of any type as doubles. It is slow and plain, for inputs and checks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gradwire/dtype.hpp"
#include "gradwire/tensor.hpp"

namespace gradwire::bench {

double load_element(DType dtype, const void* data, std::size_t index);

/// Floating types round to nearest even, by way of float32 if they are narrower. Integers round
/// down and wrap.
void store_element(DType dtype, void* data, std::size_t index, double value);

/// What `value` becomes in `dtype`.
double round_to(DType dtype, double value);

/// Fills a dense floating-point tensor from the standard normal distribution.
void fill_normal(const TensorView& tensor, std::uint64_t seed);

}  // namespace gradwire::bench

// Finds the largest elements of a gradient, nearly always in one pass over it.
#pragma once

#include <vector>

#include "compression/codec.hpp"

namespace gradwire {

// Padding would make the list a third longer.
#pragma pack(push, 4)
struct Entry {
  std::size_t index;
  float value;
};
#pragma pack(pop)

/// In the order of their indices.
using Entries = std::vector<Entry>;

/// The `k` elements of x with the largest magnitudes, ties to the lower index, without the zeros
/// among them and with every inf and NaN. Updates the residual as if nothing were sent.
Entries select_top_k(const Gradient& gradient, std::size_t k);

/// A magnitude that somewhat more than `k` elements of x are very likely to reach, from a sample.
std::uint32_t estimate_least_magnitude(const Gradient& gradient, std::size_t k);

/// select_top_k from a given estimate. A bad one costs time, and never changes the result.
Entries select_top_k(const Gradient& gradient, std::size_t k, std::uint32_t estimate);

}  // namespace gradwire

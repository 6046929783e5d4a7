// Lays several runs end to end in one buffer, so that they travel as one.
#pragma once

#include <span>

#include "collectives/algorithms/reduction.hpp"
#include "collectives/exchange.hpp"

namespace gradwire {

inline std::size_t count_in(std::span<const DenseRun> runs) {
  std::size_t count = 0;
  for (const DenseRun& run : runs) count += run.count;
  return count;
}

/// A run with no input is packed as the operator's identity.
inline void pack(std::span<const DenseRun> runs, const Reduction& reduction, std::byte* packed) {
  for (const DenseRun& run : runs) {
    const std::size_t bytes = run.count * size_of(reduction.dtype);
    if (run.input != nullptr) {
      copy_bytes({run.input, bytes}, packed);
    } else {
      fill_identity(reduction.op, reduction.dtype, run.count, packed);
    }
    packed += bytes;
  }
}

inline void unpack(const std::byte* packed, DType dtype, std::span<const DenseRun> runs) {
  for (const DenseRun& run : runs) {
    const std::size_t bytes = run.count * size_of(dtype);
    if (run.output != nullptr) copy_bytes({packed, bytes}, run.output);
    packed += bytes;
  }
}

}  // namespace gradwire

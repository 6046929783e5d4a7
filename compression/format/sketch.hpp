// A count sketch: each element is added, with a pseudo-random sign, to one of kSketchSize buckets.
// It is linear, so the ranks' sketches average as their gradients do, and the sum of its squares
// estimates that of the elements without bias.
//
// A tensor is taken in rows as long as the sketch. A row falls on consecutive buckets, which suits
// vector units, but each row begins at its own: else a heavy column of a matrix would fill a few.
#pragma once

#include <cstdint>

#include "common/mix.hpp"
#include "gradwire/limits.hpp"

namespace gradwire {

constexpr float sketch_sign(std::uint32_t index) {
  return mix_bits(index) >> 63 == 0 ? 1.0F : -1.0F;
}

/// Element i goes to bucket b = (first_bucket + i) % kSketchSize, multiplied by `sign` and by
/// sketch_sign(first_sign + b).
struct SketchRow {
  constexpr SketchRow(std::uint64_t seed, std::uint64_t row)
      : SketchRow(mix_bits(mix_bits(~seed) + row)) {}

  std::uint32_t first_bucket;
  std::uint32_t first_sign;
  float sign;

 private:
  explicit constexpr SketchRow(std::uint64_t bits)
      : first_bucket(static_cast<std::uint32_t>(bits % kSketchSize)),
        first_sign(static_cast<std::uint32_t>((bits >> 32) % kSketchSize)),
        sign(bits >> 63 == 0 ? 1.0F : -1.0F) {}
};

}  // namespace gradwire

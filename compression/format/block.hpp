// What all codecs share: the header that opens a block, and the arithmetic before encoding and
// after summing. Everything under format/ is constexpr, so that device code can use it unchanged.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/half.hpp"
#include "compression/codec.hpp"

namespace gradwire {

/// What follows the header. Zero is no form, so a buffer that was never written is not a block.
enum class BlockForm : std::uint8_t {
  /// One half-type value an element.
  kHalves = 1,
  /// The same, with the division and the postscale already applied.
  kFinishedHalves,
  /// One float32 an element.
  kFloats,
  /// Multiples of the 2-bit threshold: see two_bit.hpp.
  kPlanes,
  /// The elements that are not zero: see sparse.hpp.
  kEntries,
  /// Small whole numbers, and their scales: see integers.hpp.
  kIntegers,
};

/// Travels as one little-endian word, with the form in its lowest byte.
struct BlockHeader {
  BlockForm form{};
  /// The ranks summed in kPlanes, the entries in kEntries, the bits of kIntegers, or else zero.
  std::uint64_t number = 0;

  [[nodiscard]] constexpr std::uint64_t pack() const {
    return number << 8 | static_cast<std::uint8_t>(form);
  }
  static constexpr BlockHeader unpack(std::uint64_t word) {
    return {static_cast<BlockForm>(word & 0xff), word >> 8};
  }
};

inline constexpr std::size_t kBlockHeaderBytes = sizeof(std::uint64_t);

constexpr std::size_t half_block_bytes(std::size_t count) {
  return kBlockHeaderBytes + count * sizeof(std::uint16_t);
}

constexpr std::size_t float_block_bytes(std::size_t count) {
  return kBlockHeaderBytes + count * sizeof(float);
}

/// The x that a codec sees. Like the rest, it must be compiled without fused multiply-adds.
constexpr float corrected(float residual, float prescale, float gradient) {
  return residual + prescale * gradient;
}

/// The residual after `sent` went out for `x`. An inf or a NaN never enters it.
constexpr float next_residual(float residual, float x, float sent) {
  return is_finite(x) ? x - sent : residual;
}

constexpr float finished(float sum, Finish finish) {
  return finish.postscale * (sum / static_cast<float>(finish.divisor));
}

}  // namespace gradwire

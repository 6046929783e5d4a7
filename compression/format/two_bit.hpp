// The 2-bit codec's blocks. Each element has a level, the multiple of the threshold that it stands
// for, in two's complement; the most negative level means "not finite".
//
// Levels are stored as bit planes, lowest first: plane p holds bit p of every element, padded to
// whole words. So a level takes no more bits than its range needs, a SIMD comparison or a warp's
// ballot writes a plane directly, and one logical instruction adds 64 elements.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "compression/format/block.hpp"

namespace gradwire {

using PlaneWord = std::uint64_t;
inline constexpr std::size_t kPlaneWordBits = 64;

/// Keeps every level exact in float32.
inline constexpr std::uint64_t kMaxSummedRanks = (1 << 24) - 1;

/// The planes that a sum over `ranks` needs: 2 for one rank, 3 up to three, 4 up to seven.
constexpr std::size_t plane_count(std::uint64_t ranks) {
  std::size_t planes = ranks == 0 ? 0 : 1;
  for (; ranks != 0; ranks >>= 1) ++planes;  // std::bit_width has no form for the device
  return planes;
}

inline constexpr std::size_t kMaxPlanes = plane_count(kMaxSummedRanks);

constexpr std::size_t plane_bytes(std::size_t count) {
  return divide_up(count, kPlaneWordBits) * sizeof(PlaneWord);
}

constexpr std::size_t two_bit_block_bytes(std::size_t count, std::uint64_t ranks) {
  return kBlockHeaderBytes + plane_count(ranks) * plane_bytes(count);
}

/// One rank's level for one element: 01 is +T, 11 is -T, and 10 is not finite.
struct TwoBits {
  bool low = false;
  bool high = false;
  float sent = 0;
};

constexpr TwoBits quantize(float x, float threshold) {
  if (!is_finite(x)) return {false, true, x};
  if (x >= threshold) return {true, false, threshold};
  if (x <= -threshold) return {true, true, -threshold};
  return {};
}

/// What the `planes` low bits of `bits` stand for.
constexpr float dequantize(std::uint32_t bits, std::size_t planes, float threshold) {
  const std::uint32_t sign = 1U << (planes - 1);
  if (bits == sign) return std::bit_cast<float>(kFloatNanBits);
  return static_cast<float>(static_cast<std::int32_t>((bits ^ sign) - sign)) * threshold;
}

}  // namespace gradwire

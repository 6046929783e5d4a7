// The blocks of int8, int4 and int2. Each group of 64 elements has a scale, and each element a
// level: the multiple of that scale that it stands for.
//
// Levels run from -2^(bits-1) to 2^(bits-1) - 1. The scale has a sign, which turns the longer side
// towards the group's largest magnitude. So every level is of use and zero is still one of them.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "compression/format/block.hpp"

namespace gradwire {

inline constexpr std::size_t kScaleGroup = 64;
/// A magnitude above this counts as not finite, so that no level or residual can overflow.
inline constexpr float kLargestRounded = 0x1p124F;
/// Adding this to a small number rounds it to nearest even, and leaves it in the lowest bits.
inline constexpr float kRounder = 0x1.8p23F;

/// After the header come the levels of all groups, the last one padded, and then the scales, as
/// bfloat16. Of a group's n bytes, byte j has the levels j, j + n and so on, lowest first, each
/// with 2^(bits-1) added.
struct IntegersLayout {
  constexpr IntegersLayout(std::size_t count, unsigned bits)
      : group_bytes(kScaleGroup * bits / 8),
        scales(kBlockHeaderBytes + divide_up(count, kScaleGroup) * group_bytes),
        bytes(scales + divide_up(count, kScaleGroup) * sizeof(std::uint16_t)) {}

  std::size_t group_bytes;
  std::size_t scales;
  std::size_t bytes;
};

constexpr float level_bias(unsigned bits) { return static_cast<float>(1U << (bits - 1)); }

/// The least scale, as the bits of a bfloat16, at which every element from `lowest` <= 0 to
/// `highest` >= 0 is within half a step of a level. It is NaN if `highest` is too large.
constexpr std::uint16_t group_scale(float lowest, float highest, unsigned bits) {
  constexpr float kSmallestNormal = 0x1p-126F;
  if (highest > kLargestRounded) return kFloatNanBits >> 16;
  // Which side is the longer is a toss-up, so no branch may depend on it.
  const float depth = -lowest;
  const std::uint32_t turn = std::bit_cast<std::uint32_t>(depth - highest) >> 16 & 0x8000;
  const float longer = (highest > depth ? highest : depth) / level_bias(bits);
  const float shorter = (highest < depth ? highest : depth) / (level_bias(bits) - 0.5F);
  const float step = longer > shorter ? longer : shorter;
  if (step < kSmallestNormal) return 0;
  const std::uint32_t rounded_up = (std::bit_cast<std::uint32_t>(step) + 0xffff) >> 16;
  return static_cast<std::uint16_t>(rounded_up | turn);
}

/// What a group's elements are multiplied by to find their levels.
constexpr float inverse_of_scale(float scale) { return scale == 0 ? 0 : 1 / scale; }

/// `x` is finite.
constexpr float level_of(float x, float inverse, unsigned bits) {
  const float nearest = (x * inverse + kRounder) - kRounder;
  return nearest < level_bias(bits) ? nearest : level_bias(bits) - 1;
}

}  // namespace gradwire

// Conversions between float32 and the two half types, one element at a time. They define what the
// SIMD forms in half-inl.hpp must give, and are constexpr so that device code can call them too.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "gradwire/dtype.hpp"

namespace gradwire {

inline constexpr std::uint32_t kFloatMagnitudeMask = 0x7fffffff;
inline constexpr std::uint32_t kFloatInfinityBits = 0x7f800000;

/// Processors disagree on the sign and payload of a computed NaN, so results hold only these.
inline constexpr std::uint32_t kFloatNanBits = 0x7fc00000;
inline constexpr std::uint16_t kFloat16NanBits = 0x7e00;
inline constexpr std::uint16_t kBFloat16NanBits = 0x7fc0;

inline constexpr std::uint32_t kFloat16InfinityBits = 0x7c00;
inline constexpr std::uint32_t kFloat16SmallestNormalBits = 0x0400;
/// The difference of the two exponent biases, in float32's exponent field.
inline constexpr std::uint32_t kFloat16Rebias = (127 - 15) << 23;

/// The bits of abs(value). They order as the magnitudes do, with NaN above infinity.
constexpr std::uint32_t magnitude_bits(float value) {
  return std::bit_cast<std::uint32_t>(value) & kFloatMagnitudeMask;
}

constexpr bool is_finite(float value) { return magnitude_bits(value) < kFloatInfinityBits; }
constexpr bool is_nan(float value) { return magnitude_bits(value) > kFloatInfinityBits; }

constexpr float canonical_nan(float value) {
  return is_nan(value) ? std::bit_cast<float>(kFloatNanBits) : value;
}

constexpr float bfloat16_to_float(std::uint16_t half) {
  return std::bit_cast<float>(std::uint32_t{half} << 16);
}

constexpr float float16_to_float(std::uint16_t half) {
  const std::uint32_t magnitude = half & 0x7fffU;
  std::uint32_t bits = (magnitude << 13) + kFloat16Rebias;
  if (magnitude >= kFloat16InfinityBits) bits |= kFloatInfinityBits;
  if (magnitude < kFloat16SmallestNormalBits) {
    bits = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  }
  return std::bit_cast<float>(bits | ((half & 0x8000U) << 16));
}

/// Rounds to nearest, ties to even.
constexpr std::uint16_t float_to_bfloat16(float value) {
  if (is_nan(value)) return kBFloat16NanBits;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

/// Rounds to nearest, ties to even. Magnitudes from 65520 up become infinite.
constexpr std::uint16_t float_to_float16(float value) {
  if (is_nan(value)) return kFloat16NanBits;
  const std::uint32_t magnitude = magnitude_bits(value);
  std::uint32_t half = (magnitude - kFloat16Rebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  if (half > kFloat16InfinityBits) half = kFloat16InfinityBits;
  if (std::bit_cast<float>(magnitude) < 0x1p-14F) {
    // Next to 0.5, float32 is spaced as float16's subnormals are, so the adder does the rounding.
    half = magnitude_bits(std::bit_cast<float>(magnitude) + 0.5F) - magnitude_bits(0.5F);
  }
  return static_cast<std::uint16_t>(half | ((std::bit_cast<std::uint32_t>(value) >> 16) & 0x8000));
}

/// Element `index` of an array of float32, float16 or bfloat16, which may lie at any address.
inline float load_float(DType dtype, const std::byte* array, std::size_t index) {
  if (dtype == DType::kFloat32) {
    float value = 0;
    std::memcpy(&value, array + index * sizeof value, sizeof value);
    return value;
  }
  std::uint16_t half = 0;
  std::memcpy(&half, array + index * sizeof half, sizeof half);
  return dtype == DType::kFloat16 ? float16_to_float(half) : bfloat16_to_float(half);
}

/// The inverse of load_float. It rounds, and writes any NaN as the canonical one.
inline void store_float(float value, DType dtype, std::byte* array, std::size_t index) {
  if (dtype == DType::kFloat32) {
    value = canonical_nan(value);
    std::memcpy(array + index * sizeof value, &value, sizeof value);
    return;
  }
  const std::uint16_t half =
      dtype == DType::kFloat16 ? float_to_float16(value) : float_to_bfloat16(value);
  std::memcpy(array + index * sizeof half, &half, sizeof half);
}

}  // namespace gradwire

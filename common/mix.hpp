// A hash of 64 bits that is the same on every host.
#pragma once

#include <cstdint>

namespace gradwire {

/// SplitMix64's finaliser: one to one, and each input bit flips about half of the output's.
constexpr std::uint64_t mix_bits(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

}  // namespace gradwire

// The blocks of the threshold and top-k codecs, and the rules for what they send.
//
// A block holds the elements that are not zero, as kEntries or, where that is no shorter, kFloats.
// Sums start from +0, which makes an absent element and a zero of either sign the same thing.
#pragma once

#include <cstddef>
#include <cstdint>

#include "compression/format/block.hpp"

namespace gradwire {

/// A run is cut into segments, so that a position within one fits 16 bits.
inline constexpr std::size_t kSegmentElements = std::size_t{1} << 16;

/// Where the three arrays of a kEntries block begin. Entries are in the order of their elements.
struct EntriesLayout {
  constexpr EntriesLayout(std::size_t count, std::size_t entries)
      : segments(divide_up(count, kSegmentElements)),
        values(ends + segments * sizeof(std::uint32_t)),
        positions(values + entries * sizeof(float)),
        bytes(positions + entries * sizeof(std::uint16_t)) {}

  std::size_t segments;
  /// For each segment, a uint32: the number of entries in it and before it.
  std::size_t ends = kBlockHeaderBytes;
  /// For each entry, a float32.
  std::size_t values;
  /// For each entry, a uint16: its position in its segment.
  std::size_t positions;
  std::size_t bytes;
};

constexpr BlockForm sparse_form(std::size_t count, std::size_t entries) {
  const bool shorter =
      entries <= UINT32_MAX && EntriesLayout(count, entries).bytes < float_block_bytes(count);
  return shorter ? BlockForm::kEntries : BlockForm::kFloats;
}

/// Both codecs compare magnitude_bits, in which an inf or a NaN beats any threshold. This is the
/// least magnitude that is worth sending: a zero adds nothing, even where top-k picks it.
inline constexpr std::uint32_t kLeastNonzeroMagnitude = 1;

/// ceil(ratio * count), for the decimal ratio that the user meant: in binary, 0.07 * 100 exceeds 7.
constexpr std::size_t top_k_count(double ratio, std::size_t count) {
  const double product = ratio * static_cast<double>(count);
  const auto whole = static_cast<std::size_t>(product);
  return product - static_cast<double>(whole) > product * 0x1p-51 ? whole + 1 : whole;
}

}  // namespace gradwire

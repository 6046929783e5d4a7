// Lists of the elements that a sparse codec sends, and how they are gathered from a tensor.
#pragma once

#include <vector>

#include "compression/cpu/kernels.hpp"

namespace gradwire {

// Padding would make top-k's list a third longer.
#pragma pack(push, 4)
struct Entry {
  std::size_t index;
  float value;
};
#pragma pack(pop)

/// In the order of their indices.
using Entries = std::vector<Entry>;

/// Appends the elements of `tile` that pick() finds, numbered from `first_index`, and returns them.
inline std::span<const Entry> gather(const Gradient& tile, std::size_t first_index,
                                     std::uint32_t least_magnitude, Entries& entries) {
  Picks picks;
  pick(tile, least_magnitude, picks);
  entries.resize(entries.size() + picks.count);
  const std::span<Entry> added = std::span(entries).last(picks.count);
  for (std::size_t i = 0; i < picks.count; ++i) {
    added[i] = {first_index + picks.positions[i], picks.x[picks.positions[i]]};
  }
  return added;
}

/// Takes entries that gather() left in the residual out of it.
inline void mark_sent(const Gradient& gradient, std::span<const Entry> entries) {
  for (const Entry entry : entries) keep_unsent(gradient, entry.index, entry.value, entry.value);
}

}  // namespace gradwire

// Cuts a slice into the parts that its ranks own.
#pragma once

#include <algorithm>
#include <cstddef>

#include "common/memory.hpp"

namespace gradwire {

struct Range {
  std::size_t offset = 0;
  std::size_t count = 0;
  [[nodiscard]] std::size_t end() const { return offset + count; }
};

/// Part `index` of `count` elements. Parts begin on multiples of 64 elements, which keeps them on
/// cache lines of their own; with too few elements, some are empty.
inline Range part_of(std::size_t count, int parts, int index) {
  constexpr std::size_t kGrain = 64;
  const auto boundary = [&](int part) {
    const std::size_t grains = divide_up(count, kGrain) * static_cast<std::size_t>(part);
    return std::min(count, kGrain * divide_up(grains, static_cast<std::size_t>(parts)));
  };
  return {boundary(index), boundary(index + 1) - boundary(index)};
}

}  // namespace gradwire

#include "runtime/store/model/layout.hpp"

#include <algorithm>

#include "common/memory.hpp"

namespace gradwire::store {
namespace {

/// Pieces start where the integer codecs' groups do.
constexpr std::size_t kBlockElements = 64;
/// Below this, another message costs more than an even spread gains.
constexpr std::size_t kSmallestPartElements = 1024;

}  // namespace

Layout Layout::dense(std::size_t elements, int ranks, int first_shard, std::size_t piece_elements) {
  Layout layout;
  layout.units_ = elements;
  layout.ranks_ = static_cast<std::size_t>(ranks);
  layout.first_shard_ = static_cast<std::size_t>(first_shard);
  piece_elements = std::max(piece_elements / kBlockElements, std::size_t{1}) * kBlockElements;
  layout.parts_ = std::clamp(elements / std::min(kSmallestPartElements, piece_elements),
                             std::size_t{1}, layout.ranks_);
  layout.pieces_per_part_ =
      std::max(divide_up(elements, layout.parts_ * piece_elements), std::size_t{1});
  return layout;
}

Layout Layout::table(std::size_t rows, std::size_t width, int ranks) {
  Layout layout;
  layout.table_ = true;
  layout.units_ = rows;
  layout.unit_elements_ = width;
  layout.ranks_ = layout.parts_ = static_cast<std::size_t>(ranks);
  return layout;
}

Part Layout::part(int shard) const {
  const std::size_t index = part_index(shard);
  if (table_) return {index, ranks_, (units_ + ranks_ - 1 - index) / ranks_};
  if (index >= parts_) return {};
  const std::size_t first = boundary(index * pieces_per_part_);
  return {first, 1, boundary((index + 1) * pieces_per_part_) - first};
}

Piece Layout::piece(std::size_t index) const {
  const auto shard = static_cast<int>((first_shard_ + index % parts_) % ranks_);
  if (table_) return {.shard = shard, .count = elements_on(shard)};
  const std::size_t start = index % parts_ * pieces_per_part_;
  const std::size_t position = index / parts_;
  const std::size_t first = boundary(start + position);
  return {shard, position, first, boundary(start + position + 1) - first, first - boundary(start)};
}

std::size_t Layout::part_index(int shard) const {
  return (static_cast<std::size_t>(shard) + ranks_ - first_shard_) % ranks_;
}

std::size_t Layout::boundary(std::size_t n) const {
  const std::size_t blocks = divide_up(units_, kBlockElements);
  const std::size_t before = blocks / piece_count() * n + std::min(n, blocks % piece_count());
  return std::min(before * kBlockElements, units_);
}

}  // namespace gradwire::store

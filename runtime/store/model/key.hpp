// What every rank knows about a key.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "gradwire/store.hpp"
#include "runtime/store/model/layout.hpp"

namespace gradwire::store {

/// The type that a shard keeps and sums a key in.
constexpr DType master_type(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

/// Copies elements between a type and itself or its master type, either way.
void convert(DType from, const std::byte* input, DType to, std::byte* output, std::size_t count);

inline std::byte* address(const TensorView& tensor, std::size_t element = 0) {
  return static_cast<std::byte*>(tensor.data) + element * size_of(tensor.dtype);
}

/// "a float32 [2, 3] table", for messages.
std::string describe(const KeyDescription& key);

/// Never changes, so any thread may read it.
struct KeyInfo : KeyDescription {
  /// Counts keys in the order in which they were made.
  std::size_t id = 0;
  Layout layout;

  [[nodiscard]] std::size_t row_width() const {
    return shape.empty() ? 1 : element_count(std::span(shape).subspan(1));
  }
};

inline std::size_t shard_of(const KeyInfo& table, std::int64_t id) {
  const std::size_t ranks = table.layout.ranks();
  return table.unbounded ? shard_of_id(id, ranks) : static_cast<std::size_t>(id) % ranks;
}

/// The elements of a row that lie in a piece, whose ends may cut a dense key's rows.
struct RowSpan {
  RowSpan(const KeyInfo& key, const Piece& piece, std::size_t width, std::int64_t row)
      : first(static_cast<std::size_t>(row) * width), count(width) {
    if (key.table) return;
    const std::size_t end = std::min(first + width, piece.first + piece.count);
    skipped = std::max(first, piece.first) - first;
    first += skipped;
    count = std::max(end, first) - first;
  }

  /// As the piece counts them. It means nothing in an unbounded table.
  std::size_t first;
  std::size_t count;
  /// The row's elements before them.
  std::size_t skipped = 0;
};

}  // namespace gradwire::store

// Writes and reads the blocks that format/sparse.hpp describes.
#pragma once

#include "compression/cpu/entries.hpp"

namespace gradwire {

/// Writes the block of elements [offset, offset + count), among which all `entries` lie, in the
/// shorter form. Returns its length.
std::size_t write_sparse_block(std::span<const Entry> entries, std::size_t offset,
                               std::size_t count, Bytes block);

/// Reads a block from its first element to its last.
class SparseReader {
 public:
  /// Checks the whole block, so that reading it cannot fail half-way.
  SparseReader(ConstBytes block, std::size_t count);

  /// Adds the next tile, elements [first, first + tile.size()), to `tile`.
  void add_to(std::span<float> tile, std::size_t first);

 private:
  const std::byte* values_ = nullptr;
  /// Both are null in a dense block.
  const std::byte* ends_ = nullptr;
  const std::byte* positions_ = nullptr;
  std::size_t next_entry_ = 0;
};

}  // namespace gradwire

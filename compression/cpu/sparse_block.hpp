// Writes and reads the blocks that format/sparse.hpp describes.
#pragma once

#include <vector>

#include "compression/cpu/kernels.hpp"

namespace gradwire {

/// Writes a block from its first element to its last, in whichever form turns out shorter.
class SparseWriter {
 public:
  /// `block` has room for `count` floats and a header.
  SparseWriter(Bytes block, std::size_t count);

  /// Appends the next tile.
  void append(const Picks& picks);

  /// Appends the next tiles: those elements of `run` that reach `least_magnitude` are sent.
  void append_large(const Gradient& run, std::uint32_t least_magnitude);

  /// Elements that were not appended are zero. Returns the block's length.
  std::size_t finish();

 private:
  void append_entries(const Picks& picks);
  void turn_dense();
  void turn_sparse();

  Bytes block_;
  std::size_t count_;
  /// The elements that were appended so far, and how many of them are not zero.
  std::size_t elements_ = 0;
  std::size_t entries_ = 0;
  /// A guess from those, until the end. A wrong one costs a conversion.
  BlockForm form_ = BlockForm::kEntries;
  /// Their place in the block is known only at the end. The values go there at once.
  std::vector<std::uint16_t> positions_;
  /// For each segment so far, the number of entries in it and before it.
  std::vector<std::uint32_t> ends_;
};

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

// Where each element of a key lives. A shard holds one part of a key, and runs the rounds of each
// piece of that part on their own.
//
// A dense key's parts are consecutive ranges of elements, cut into pieces small enough to overtake
// one another. Row r of a table lies on shard r % ranks, whose whole part is one piece, so that the
// cost of a round does not grow with the table. An unbounded table is laid out as one of no rows,
// and a hash of each id chooses its shard.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/mix.hpp"

namespace gradwire::store {

/// In an unbounded table. No checkpoint depends on it.
constexpr std::size_t shard_of_id(std::int64_t id, std::size_t ranks) {
  return (mix_bits(static_cast<std::uint64_t>(id)) >> 32) * ranks >> 32;
}

/// Units first, first + stride, and so on. A unit is an element of a dense key or a row of a table.
struct Part {
  std::size_t first = 0;
  std::size_t stride = 1;
  std::size_t count = 0;

  bool operator==(const Part&) const = default;
};

struct Piece {
  int shard = 0;
  /// Its position among that shard's pieces of the key.
  std::size_t position = 0;
  /// Messages address elements [first, first + count): of a dense key, or of a table's part.
  std::size_t first = 0;
  std::size_t count = 0;
  /// Where `first` lies in the shard's arrays.
  std::size_t offset = 0;
};

class Layout {
 public:
  /// A key too small to be worth spreading over all ranks takes the shards from `first_shard` on.
  static Layout dense(std::size_t elements, int ranks, int first_shard, std::size_t piece_elements);
  static Layout table(std::size_t rows, std::size_t width, int ranks);

  [[nodiscard]] bool is_table() const { return table_; }
  [[nodiscard]] std::size_t ranks() const { return ranks_; }
  [[nodiscard]] std::size_t unit_elements() const { return unit_elements_; }
  [[nodiscard]] Part part(int shard) const;
  [[nodiscard]] std::size_t elements_on(int shard) const {
    return part(shard).count * unit_elements_;
  }

  /// Never 0. Neighbouring indexes lie on different shards, which keeps every link busy.
  [[nodiscard]] std::size_t piece_count() const { return parts_ * pieces_per_part_; }
  [[nodiscard]] Piece piece(std::size_t index) const;
  [[nodiscard]] std::size_t pieces_on(int shard) const {
    return part_index(shard) < parts_ ? pieces_per_part_ : 0;
  }

 private:
  Layout() = default;
  [[nodiscard]] std::size_t part_index(int shard) const;
  /// The first element of a dense key's n-th piece, counting from its start.
  [[nodiscard]] std::size_t boundary(std::size_t n) const;

  bool table_ = false;
  std::size_t units_ = 0;
  std::size_t unit_elements_ = 1;
  std::size_t ranks_ = 1;
  std::size_t first_shard_ = 0;
  std::size_t parts_ = 1;
  std::size_t pieces_per_part_ = 1;
};

}  // namespace gradwire::store

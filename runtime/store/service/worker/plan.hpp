// Cuts one access to a key into fragments, and maps each to the caller's tensor. The caller's
// thread does the planning, so sorting a large batch of ids never holds up the coordinator.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/store/model/key.hpp"

namespace gradwire::store {

/// About what one row's id takes in a message.
inline std::size_t id_bytes(const KeyInfo& key) { return key.unbounded ? 8 : 3; }

struct Fragment {
  std::size_t piece = 0;
  /// Entries of Plan::rows if the plan is sparse, and otherwise elements, as the piece counts them.
  std::size_t first = 0;
  std::size_t count = 0;
  /// Whether it is the piece's last.
  bool last = true;
};

struct Plan {
  bool sparse = false;
  std::vector<Fragment> fragments{};
  /// A row as its piece counts rows, and its position in the caller's tensor.
  std::vector<std::int64_t> rows{};
  std::vector<std::size_t> positions{};

  /// Calls visit(offset, count) for each run of the caller's elements that `fragment` carries.
  template <class Visit>
  void for_each_run(const KeyInfo& key, const Fragment& fragment, Visit visit) const {
    if (!sparse && !key.table) return visit(fragment.first, fragment.count);
    const Piece piece = key.layout.piece(fragment.piece);
    const std::size_t width = key.row_width();
    if (sparse) {
      for (std::size_t i = fragment.first; i < fragment.first + fragment.count; ++i) {
        const RowSpan span(key, piece, width, rows[i]);
        visit(positions[i] * width + span.skipped, span.count);
      }
      return;
    }
    const Part part = key.layout.part(piece.shard);
    for (std::size_t at = fragment.first; at < fragment.first + fragment.count; at += width) {
      visit((part.first + at / width * part.stride) * width, width);
    }
  }
};

/// Covers the whole key.
Plan plan_whole(const KeyInfo& key, std::size_t fragment_bytes);

/// Covers the rows with these ascending ids. A push, `every_piece`, also visits the pieces that
/// hold none of them, whose rounds would otherwise wait for it.
Plan plan_rows(const KeyInfo& key, std::span<const std::int64_t> ids, bool every_piece,
               std::size_t fragment_bytes);

/// Covers the ids of an unbounded table whose shards hold so many `rows`. It reads each shard from
/// its last index down, and so misses no row that an eviction moves meanwhile.
Plan plan_ids(std::span<const std::size_t> rows, std::size_t fragment_bytes);

}  // namespace gradwire::store

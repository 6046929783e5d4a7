// Sums the pushes that make one round of one piece, in the order of their ranks.
#pragma once

#include <span>
#include <vector>

#include "runtime/store/model/key.hpp"
#include "runtime/store/model/update.hpp"
#include "runtime/store/service/wire/protocol.hpp"

namespace gradwire::store {

/// Covers the whole piece if any push was dense, and otherwise the rows that were pushed.
struct RoundSum {
  std::vector<Run> runs{};
  Memory buffer{};
  /// In an unbounded table, the id of each run, ascending. The offsets are then still to be found.
  std::vector<std::int64_t> ids{};
};

/// The sum is in the key's master type. With `may_borrow`, runs may point into the payloads. A
/// sum of whole, uncompressed pushes is written to `destination`, unless that is null.
RoundSum sum_round(const KeyInfo& key, const Piece& piece,
                   std::span<const Request* const> fragments, bool may_borrow,
                   std::byte* destination);

}  // namespace gradwire::store

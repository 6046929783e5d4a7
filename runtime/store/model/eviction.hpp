// Which rows go when a table passes max_rows: the oldest of the whole table, wherever they lie. The
// shards tell one another their oldest, and each works out the same answer.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace gradwire::store {

/// The lower is the older.
struct RowAge {
  std::int64_t round = 0;
  std::int64_t id = 0;

  auto operator<=>(const RowAge&) const = default;
};

/// One shard's rows as they would be after a round, if none were dropped.
struct Occupancy {
  std::size_t held = 0;
  /// The distinct ids of the round.
  std::size_t pushed = 0;
  /// The oldest that the round leaves untouched, in order, and whether there may be others.
  std::vector<RowAge> oldest{};
  bool has_more = false;
};

struct Eviction {
  /// So that a limit that is lowered a long way takes many exchanges, and little memory.
  static constexpr std::size_t kMostListed = std::size_t{1} << 16;

  enum Kind : std::uint8_t {
    kDrop,           // the shard that asks drops `count` rows
    kListMore,       // it drops them, and then every shard lists its next `to_list`
    kRoundTooLarge,  // the round has `count` ids, which cannot all stay
  };
  Kind kind = kDrop;
  std::size_t count = 0;
  std::size_t to_list = 0;

  bool operator==(const Eviction&) const = default;
};

/// For the shard at index `own`. All of them get the same kind.
Eviction choose_eviction(std::span<const Occupancy> shards, std::size_t own, std::size_t max_rows);

}  // namespace gradwire::store

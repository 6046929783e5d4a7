// The exchange that a table with max_rows needs in each round: every shard tells every other how
// full it is, and which of its rows are the oldest.
#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "runtime/store/model/eviction.hpp"
#include "runtime/store/service/wire/protocol.hpp"

namespace gradwire::store {

class Occupancies {
 public:
  /// In an asynchronous store the shards have no rounds in common, so each keeps to itself.
  Occupancies(Outbox& outbox, int rank, int ranks, StoreMode mode);

  void report(std::size_t key, const Occupancy& own);
  /// Returns what to do in the key's round, once all have reported.
  std::optional<Eviction> on_report(std::size_t key, int shard, WireReader& reader,
                                    std::size_t max_rows);

  /// This shard's part of an even split.
  [[nodiscard]] std::size_t share_of(std::size_t max_rows) const;

 private:
  Outbox& outbox_;
  int rank_;
  int ranks_;
  /// The shards that it reports to and hears from are `first_` and those after it.
  int first_;
  int count_;
  /// By key, then shard. A shard may be a report ahead.
  std::map<std::size_t, std::map<int, std::deque<Occupancy>>> heard_;
};

}  // namespace gradwire::store

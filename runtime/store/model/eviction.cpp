#include "runtime/store/model/eviction.hpp"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

namespace gradwire::store {

Eviction choose_eviction(std::span<const Occupancy> shards, std::size_t own, std::size_t max_rows) {
  std::size_t held = 0;
  std::size_t pushed = 0;
  for (const Occupancy& shard : shards) {
    held += shard.held;
    pushed += shard.pushed;
  }
  if (pushed > max_rows) return {Eviction::kRoundTooLarge, pushed};
  if (held <= max_rows) return {};

  const std::size_t excess = held - max_rows;
  using Head = std::pair<RowAge, std::size_t>;
  std::priority_queue<Head, std::vector<Head>, std::greater<>> heads;
  std::vector<std::size_t> taken(shards.size());
  // Whether a list has run out, whose next row might be the oldest of all.
  bool is_unsure = false;
  const auto offer_next = [&](std::size_t shard) {
    if (taken[shard] < shards[shard].oldest.size()) {
      heads.emplace(shards[shard].oldest[taken[shard]], shard);
    } else {
      is_unsure = is_unsure || shards[shard].has_more;
    }
  };
  for (std::size_t shard = 0; shard < shards.size(); ++shard) offer_next(shard);
  for (std::size_t left = excess; left > 0; --left) {
    if (is_unsure) return {Eviction::kListMore, taken[own], std::min(left, Eviction::kMostListed)};
    if (heads.empty()) break;
    const std::size_t shard = heads.top().second;
    heads.pop();
    ++taken[shard];
    offer_next(shard);
  }
  return {Eviction::kDrop, taken[own]};
}

}  // namespace gradwire::store

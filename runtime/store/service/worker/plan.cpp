#include "runtime/store/service/worker/plan.hpp"

#include <algorithm>
#include <numeric>

#include "common/memory.hpp"

namespace gradwire::store {
namespace {

std::size_t rows_per_fragment(const KeyInfo& key, std::size_t fragment_bytes) {
  return std::max<std::size_t>(
      fragment_bytes / (key.row_width() * size_of(key.dtype) + id_bytes(key)), 1);
}

/// Cuts each piece's range into fragments of `step`, and takes the pieces in turn, so that every
/// link has work from the start.
std::vector<Fragment> interleave(std::vector<Fragment> ranges, std::size_t step, bool every_piece) {
  if (!every_piece) std::erase_if(ranges, [](const Fragment& range) { return range.count == 0; });
  std::vector<Fragment> fragments;
  while (!ranges.empty()) {
    for (Fragment& range : ranges) {
      const std::size_t count = std::min(step, range.count);
      fragments.push_back({range.piece, range.first, count, count == range.count});
      range.first += count;
      range.count -= count;
    }
    std::erase_if(ranges, [](const Fragment& range) { return range.count == 0; });
  }
  return fragments;
}

/// Groups the rows by shard, and returns each shard's range of them.
std::vector<Fragment> group_table_rows(const KeyInfo& key, std::span<const std::int64_t> ids,
                                       Plan& plan) {
  const std::size_t ranks = key.layout.ranks();
  std::vector<Fragment> ranges(ranks);
  for (const std::int64_t id : ids) ++ranges[shard_of(key, id)].count;
  std::size_t first = 0;
  for (std::size_t shard = 0; shard < ranks; ++shard) {
    first += std::exchange(ranges[shard], {.piece = shard, .first = first}).count;
  }
  for (std::size_t position = 0; position < ids.size(); ++position) {
    Fragment& range = ranges[shard_of(key, ids[position])];
    const std::size_t entry = range.first + range.count++;
    plan.rows[entry] =
        key.unbounded ? ids[position] : ids[position] / static_cast<std::int64_t>(ranks);
    plan.positions[entry] = position;
  }
  return ranges;
}

std::vector<Fragment> group_dense_rows(const KeyInfo& key, std::span<const std::int64_t> ids,
                                       Plan& plan) {
  std::copy(ids.begin(), ids.end(), plan.rows.begin());
  std::iota(plan.positions.begin(), plan.positions.end(), 0);
  const auto entries_below = [&](std::size_t row) -> std::size_t {
    return std::ranges::lower_bound(plan.rows, static_cast<std::int64_t>(row)) - plan.rows.begin();
  };
  std::vector<Fragment> ranges;
  for (std::size_t index = 0; index < key.layout.piece_count(); ++index) {
    Fragment& range = ranges.emplace_back(Fragment{.piece = index});
    const Piece piece = key.layout.piece(index);
    if (piece.count == 0) continue;
    range.first = entries_below(piece.first / key.row_width());
    range.count =
        entries_below(divide_up(piece.first + piece.count, key.row_width())) - range.first;
  }
  return ranges;
}

}  // namespace

Plan plan_whole(const KeyInfo& key, std::size_t fragment_bytes) {
  Plan plan;
  plan.fragments.reserve(key.layout.piece_count());
  for (std::size_t index = 0; index < key.layout.piece_count(); ++index) {
    const Piece piece = key.layout.piece(index);
    plan.fragments.push_back({index, piece.first, piece.count});
  }
  if (key.table) {
    const std::size_t step = rows_per_fragment(key, fragment_bytes) * key.row_width();
    plan.fragments = interleave(std::move(plan.fragments), step, true);
  }
  return plan;
}

Plan plan_rows(const KeyInfo& key, std::span<const std::int64_t> ids, bool every_piece,
               std::size_t fragment_bytes) {
  Plan plan{.sparse = true};
  plan.rows.resize(ids.size());
  plan.positions.resize(ids.size());
  plan.fragments =
      interleave(key.table ? group_table_rows(key, ids, plan) : group_dense_rows(key, ids, plan),
                 rows_per_fragment(key, fragment_bytes), every_piece);
  return plan;
}

Plan plan_ids(std::span<const std::size_t> rows, std::size_t fragment_bytes) {
  std::vector<Fragment> ranges;
  for (const std::size_t count : rows) ranges.push_back({.piece = ranges.size(), .count = count});
  Plan plan{.fragments = interleave(std::move(ranges),
                                    divide_up(fragment_bytes, sizeof(std::int64_t)), false)};
  std::ranges::reverse(plan.fragments);
  return plan;
}

}  // namespace gradwire::store

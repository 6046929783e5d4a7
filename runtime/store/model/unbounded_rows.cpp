#include "runtime/store/model/unbounded_rows.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <new>

#include "runtime/store/model/key.hpp"

namespace gradwire::store {
namespace {

constexpr std::size_t kAbsent = IdList::kAbsent;

bool evicts(const RowLimits& limits) { return limits.evict_after_rounds || limits.max_rows; }

}  // namespace

void validate(const KeyDescription& table, const RowLimits& limits) {
  if (!table.unbounded) {
    throw InvalidArgument(
        fmt::format("admit_after, evict_after_rounds and max_rows are for a table with no fixed "
                    "size, and {} is {}",
                    to_string(table.key), describe(table)));
  }
  if (std::min({limits.admit_after, limits.evict_after_rounds.value_or(1),
                limits.max_rows.value_or(1)}) < 1) {
    throw InvalidArgument(fmt::format("the limits of the table {} must be 1 or more, not {}",
                                      to_string(table.key), to_string(limits)));
  }
}

std::string to_string(const RowLimits& limits) {
  std::string text = fmt::format("admit_after={}", limits.admit_after);
  if (limits.evict_after_rounds) {
    text += fmt::format(", evict_after_rounds={}", *limits.evict_after_rounds);
  }
  if (limits.max_rows) text += fmt::format(", max_rows={}", *limits.max_rows);
  return text;
}

void UnboundedRows::prepare_for(const RowLimits& limits) {
  if (evicts(limits)) held.keep_order(true);
}

void UnboundedRows::set_limits(const RowLimits& limits) {
  held.keep_order(evicts(limits));
  waiting.keep_order(limits.admit_after > 1);
  if (limits.admit_after == 1) waiting.clear({&pushes, 1});
  limits_ = limits;
}

void UnboundedRows::clear(std::span<const Column> columns) {
  set_limits({});
  held.clear(columns);
  evicted = 0;
}

RoundRows UnboundedRows::locate(std::vector<std::int64_t> ids) const {
  std::vector<std::size_t> indexes = held.find(ids);
  return {std::move(ids), std::move(indexes)};
}

bool UnboundedRows::is_due(std::size_t waiting_index) const {
  return (waiting_index == kAbsent ? 0 : *pushes.integers(waiting_index)) >=
         limits_.admit_after - 1;
}

std::size_t UnboundedRows::newcomers(const RoundRows& rows) const {
  std::size_t count = 0;
  for (std::size_t i = 0; i < rows.ids.size(); ++i) {
    count += rows.indexes[i] == kAbsent && is_due(waiting.find(rows.ids[i])) ? 1 : 0;
  }
  return count;
}

// A shard drops about as many rows as it admits, and none until the table is nearly full.
std::size_t UnboundedRows::oldest_needed(const RoundRows& rows, std::size_t share) const {
  const std::size_t coming = newcomers(rows);
  return held.size() + coming < share - share / 8 ? 0 : coming + coming / 4 + 32;
}

Occupancy UnboundedRows::occupancy(const RoundRows& rows, std::size_t oldest) const {
  Occupancy found{.held = held.size() + newcomers(rows), .pushed = rows.ids.size()};
  std::size_t index = held.oldest();
  for (; index != kAbsent && found.oldest.size() < oldest; index = held.newer(index)) {
    if (!std::ranges::binary_search(rows.ids, held.id(index))) {
      found.oldest.push_back({held.round(index), held.id(index)});
    }
  }
  found.has_more = index != kAbsent;
  return found;
}

std::size_t UnboundedRows::count_push(std::int64_t id, std::int64_t round,
                                      std::span<const Column> columns) {
  const std::size_t counted = waiting.size() == 0 ? kAbsent : waiting.find(id);
  if (is_due(counted)) {
    const std::size_t index = held.insert(id, round, columns);
    const Column& values = columns.front();
    initializer.fill(id, values.width().value_or(1), values.dtype(), values.row(index));
    if (counted != kAbsent) waiting.remove(counted, {&pushes, 1});
    return index;
  }
  if (counted == kAbsent) {
    const std::size_t index = waiting.insert(id, round, {&pushes, 1});
    *pushes.integers(index) = 1;
  } else {
    waiting.renew(counted, round);
    ++*pushes.integers(counted);
  }
  return kAbsent;
}

void UnboundedRows::make_room(std::size_t count, RoundRows& rows, std::span<const Column> columns) {
  if (count == 0) return;
  for (const RowAge& row : occupancy(rows, count).oldest) {
    held.remove(held.find(row.id), columns);
    ++evicted;
  }
  rows = locate(std::move(rows.ids));
}

bool UnboundedRows::admit(RoundRows& rows, std::int64_t round, std::span<const Column> columns) {
  constexpr std::size_t kAhead = 12;
  bool has_memory = true;
  for (std::size_t i = 0; i < rows.ids.size(); ++i) {
    if (i + kAhead < rows.ids.size() && rows.indexes[i + kAhead] != kAbsent) {
      __builtin_prefetch(held.rounds().row(rows.indexes[i + kAhead]));
    }
    if (rows.indexes[i] != kAbsent) {
      held.renew(rows.indexes[i], round);
    } else if (has_memory) {
      try {
        rows.indexes[i] = count_push(rows.ids[i], round, columns);
      } catch (const std::bad_alloc&) {
        has_memory = false;
      }
    }
  }
  return has_memory;
}

void UnboundedRows::evict(std::size_t count, std::int64_t round, std::span<const Column> columns) {
  const auto has_expired = [&](std::size_t index) {
    return round - held.round(index) >= limits_.evict_after_rounds.value_or(INT64_MAX);
  };
  for (std::size_t dropped = 0;
       held.oldest() != kAbsent && (dropped < count || has_expired(held.oldest())); ++dropped) {
    held.remove(held.oldest(), columns);
    ++evicted;
  }
  while (waiting.size() > kLeastIdsCounted + held.size() / 4) {
    waiting.remove(waiting.oldest(), {&pushes, 1});
  }
}

}  // namespace gradwire::store

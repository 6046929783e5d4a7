// Which ids have a row on one shard of a table with no fixed size: it admits and evicts them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/store.hpp"
#include "runtime/store/model/eviction.hpp"
#include "runtime/store/model/id_list.hpp"
#include "runtime/store/model/row_init.hpp"

namespace gradwire::store {

/// Throws InvalidArgument, with the table's name, unless it can take these limits.
void validate(const KeyDescription& table, const RowLimits& limits);
std::string to_string(const RowLimits& limits);

/// The ids that one round has pushed to the shard, ascending, and where their rows are.
struct RoundRows {
  std::vector<std::int64_t> ids{};
  std::vector<std::size_t> indexes{};
};

/// `columns`, in every call, are the table's values and then its optimizer's state.
class UnboundedRows {
 public:
  /// A shard counts the pushes of this many ids that have no row, and of one more for every four
  /// rows. Beyond that it forgets those that were pushed longest ago.
  static constexpr std::size_t kLeastIdsCounted = std::size_t{1} << 19;

  [[nodiscard]] const RowLimits& limits() const { return limits_; }
  /// Sorts the rows by age if the limits need that. set_limits does too, and then cannot fail.
  void prepare_for(const RowLimits& limits);
  void set_limits(const RowLimits& limits);
  /// Forgets every id and the limits.
  void clear(std::span<const Column> columns);

  [[nodiscard]] RoundRows locate(std::vector<std::int64_t> ids) const;
  /// What the shard would hold after this round, with up to `oldest` of the rows that it may drop.
  [[nodiscard]] Occupancy occupancy(const RoundRows& rows, std::size_t oldest) const;
  /// How many of those are nearly always enough, if the shard's fair `share` is so many rows.
  [[nodiscard]] std::size_t oldest_needed(const RoundRows& rows, std::size_t share) const;

  /// Before a round: drops the `count` oldest rows that it leaves untouched, and finds its own
  /// again.
  void make_room(std::size_t count, RoundRows& rows, std::span<const Column> columns);
  /// Notes the pushes, and gives rows to the ids that are due, with their first values and unset
  /// state. If memory runs out it returns false, and some of those stay absent.
  bool admit(RoundRows& rows, std::int64_t round, std::span<const Column> columns);
  /// Drops the `count` oldest rows, and any that have expired by the end of `round`.
  void evict(std::size_t count, std::int64_t round, std::span<const Column> columns);

  RowInitializer initializer{};
  IdList held;
  /// The ids that are not yet admitted, and their pushes.
  IdList waiting;
  Column pushes{DType::kInt64, 0};
  std::int64_t evicted = 0;

 private:
  [[nodiscard]] bool is_due(std::size_t waiting_index) const;
  [[nodiscard]] std::size_t newcomers(const RoundRows& rows) const;
  /// Returns the index of its new row, or kAbsent.
  std::size_t count_push(std::int64_t id, std::int64_t round, std::span<const Column> columns);

  RowLimits limits_{};
};

}  // namespace gradwire::store

// What one shard holds of a key, and how a round changes that.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/store/model/column.hpp"
#include "runtime/store/model/key.hpp"
#include "runtime/store/model/optimizer.hpp"
#include "runtime/store/model/unbounded_rows.hpp"
#include "runtime/store/model/update.hpp"

namespace gradwire::store {

/// How far a key has been trained.
struct Progress {
  /// What schedules count.
  std::int64_t rounds = 0;
  /// In an asynchronous store, the pushes applied since `rounds` last grew.
  std::int64_t pushes = 0;
  /// What Adam counts: the updates that the optimizer's state has seen.
  std::int64_t updates = 0;

  bool operator==(const Progress&) const = default;
};

/// Copies share their columns and their ids.
struct KeyShard {
  /// Allocates the values, and leaves them unset.
  KeyShard(std::shared_ptr<const KeyInfo> key, int shard);

  [[nodiscard]] const Column& values() const { return columns.front(); }

  /// Takes `next`, which may be null, and the state columns that it needs. It reuses its own and
  /// writes to none. Returns how many, from the first, hold state that carries over.
  std::size_t set_optimizer(OptimizerPointer next);
  /// Gives the state, but for the `kept` columns, the values that the optimizer starts with.
  void reset_state(std::size_t kept = 0);

  /// The rate of a piece's next update, or 0 with no optimizer.
  [[nodiscard]] double rate(std::size_t position) const;
  [[nodiscard]] bool clips() const { return optimizer && optimizer->clip_norm; }

  /// Of an unbounded table: admits the round's ids, and makes `runs`, which has one for each,
  /// address their rows. It leaves out those with none. Returns false if memory has run out.
  bool admit(RoundRows& rows, std::vector<Run>& runs);
  /// Runs the optimizer on `runs` of a piece; with none, their gradients replace the values.
  void update(std::size_t position, std::span<const Run> runs, double clip_factor = 1);

  std::shared_ptr<const KeyInfo> info;
  OptimizerPointer optimizer{};
  /// The values, then the state in the order of state_names().
  std::vector<Column> columns{};
  /// Null unless the table is.
  std::shared_ptr<UnboundedRows> unbounded{};
  Multipliers multipliers{};
  /// For each piece. They are equal whenever no push is under way.
  std::vector<Progress> progress;

 private:
  void start_state(std::size_t kept, std::size_t first_row);
};

}  // namespace gradwire::store

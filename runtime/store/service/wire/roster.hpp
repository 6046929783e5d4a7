// Which workers a round must still wait for. A worker announces each change after all the requests
// that it made before it, so whoever knows of the change has those requests too.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "common/wire.hpp"

namespace gradwire::store {

struct WorkerState {
  enum State : std::uint8_t {
    kWorking,
    kClosed,
    kLost,  // it left without closing
  };

  /// How often it has joined. It has nothing more for the epochs before this one.
  std::uint64_t epoch = 0;
  State state = kWorking;
  /// It has left, and no shard holds a request of its.
  bool drained = false;

  /// Whether rounds of epoch `of` go ahead without it.
  [[nodiscard]] bool excused(std::uint64_t of) const { return state == kClosed || epoch > of; }

  void write(WireWriter& writer) const {
    writer.number(epoch);
    writer.choice(state);
    writer.number(drained ? 1 : 0);
  }
  static WorkerState read(WireReader& reader) {
    return {reader.number(), reader.choice(kLost), reader.number(1) == 1};
  }
};

class Roster {
 public:
  explicit Roster(int ranks) : worker_states_(ranks) {}

  [[nodiscard]] int size() const { return static_cast<int>(worker_states_.size()); }
  [[nodiscard]] const WorkerState& operator[](int rank) const { return worker_states_[rank]; }

  void update(int rank, WorkerState worker_state) {
    worker_states_[rank] = worker_state;
    oldest_epoch_ = UINT64_MAX;
    all_drained_ = true;
    for (const WorkerState& each : worker_states_) {
      if (each.state == WorkerState::kWorking) oldest_epoch_ = std::min(oldest_epoch_, each.epoch);
      all_drained_ = all_drained_ && each.drained;
    }
  }

  /// No request of an earlier epoch can arrive any more.
  [[nodiscard]] std::uint64_t oldest_epoch() const { return oldest_epoch_; }
  [[nodiscard]] bool all_drained() const { return all_drained_; }

 private:
  std::vector<WorkerState> worker_states_;
  std::uint64_t oldest_epoch_ = 0;
  bool all_drained_ = false;
};

}  // namespace gradwire::store

// The small operations whose values ride in this rank's ballots, and so need no exchange of their
// own. Each rank's are sent once, and kept by all until the operation is agreed. If some rank's are
// missing then, the operation goes the usual way.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/operation.hpp"

namespace gradwire {

class Riders {
 public:
  /// With more at once, one fused slice is cheaper.
  static constexpr std::size_t kMostRiders = 8;

  /// `rank` is a position in the group. All riders together have at most `most_bytes`.
  Riders(int rank, std::size_t most_bytes) : rank_(rank), bytes_left_(most_bytes) {}

  static bool can_ride(const Descriptor& descriptor) {
    return descriptor.device == DeviceKind::kHost && !descriptor.compression.enabled() &&
           !descriptor.in_norm &&
           (descriptor.kind == OpKind::kAllreduce || descriptor.kind == OpKind::kBroadcast ||
            descriptor.kind == OpKind::kAllgather);
  }

  /// Takes the operation if it can ride, and there is room.
  void offer(const std::shared_ptr<Operation>& operation) {
    if (bytes_left_ == 0 || riders_.size() == kMostRiders || !can_ride(operation->descriptor))
      return;
    const std::size_t bytes = operation->input.bytes();
    if (bytes > bytes_left_ || (bytes == 0 && operation->descriptor.kind != OpKind::kAllgather))
      return;
    riders_.push_back({operation, bytes});
    bytes_left_ -= bytes;
  }

  /// The ranks have dropped its values. These two ignore an operation that does not ride.
  void send_again(const Operation& operation) {
    if (const auto rider = find(operation); rider != riders_.end()) rider->is_sent = false;
  }
  void remove(const Operation& operation) {
    const auto rider = find(operation);
    if (rider == riders_.end()) return;
    bytes_left_ += rider->bytes;
    riders_.erase(rider);
  }

  /// Calls board(name, values) for each whose values are yet to be sent.
  template <class Board>
  void send(const Board& board) {
    for (Rider& rider : riders_) {
      if (std::exchange(rider.is_sent, true)) continue;
      const Operation& operation = *rider.operation;
      const Descriptor& descriptor = operation.descriptor;
      const bool matters = descriptor.kind != OpKind::kBroadcast || descriptor.root == rank_;
      const auto* const first = static_cast<const std::byte*>(operation.input.data);
      board(operation.name, std::vector(first, first + (matters ? rider.bytes : 0)));
    }
  }

 private:
  struct Rider {
    std::shared_ptr<Operation> operation;
    std::size_t bytes;
    bool is_sent = false;
  };

  std::vector<Rider>::iterator find(const Operation& operation) {
    return std::ranges::find(riders_, &operation,
                             [](const Rider& rider) { return rider.operation.get(); });
  }

  int rank_;
  std::size_t bytes_left_;
  std::vector<Rider> riders_;
};

}  // namespace gradwire

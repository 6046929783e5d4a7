// A slice's place in the host's shared ring, and the waits for the neighbours that share it.
#pragma once

#include <cstddef>

#include "collectives/exchange.hpp"

namespace gradwire {

class RingLease {
 public:
  /// Takes `bytes` of every neighbour's ring, for `stages` calls of meet().
  RingLease(Exchange& exchange, std::size_t bytes, std::size_t stages)
      : exchange_(exchange), ring_(*exchange.fabric().ring), lease_(ring_.lease(bytes, stages)) {}

  /// Await this before the first write.
  auto room() {
    return exchange_.until([this] { return ring_.is_free(lease_); });
  }

  /// Await this to end a stage. Then what each neighbour wrote in it can be read.
  auto meet() {
    ring_.publish(lease_, ++stage_);
    exchange_.wake_neighbours();
    return exchange_.until([this] { return ring_.all_reached(lease_, stage_); });
  }

  void release() {
    ring_.release(lease_);
    exchange_.wake_neighbours();
  }

  /// `rank` is a neighbour's position in the group.
  [[nodiscard]] std::byte* area(int rank) const {
    return ring_.area(exchange_.fabric().placement.index_of(rank), lease_);
  }

 private:
  Exchange& exchange_;
  SharedRing& ring_;
  SharedRing::Lease lease_;
  std::size_t stage_ = 0;
};

}  // namespace gradwire

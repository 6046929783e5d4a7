// A slice's place in the host's shared window, and the waits for the neighbours that share it.
#pragma once

#include <cstddef>

#include "collectives/exchange.hpp"

namespace gradwire {

class WindowLease {
 public:
  /// Takes `bytes` of every neighbour's ring, for `stages` calls of meet().
  WindowLease(Exchange& exchange, std::size_t bytes, std::size_t stages)
      : exchange_(exchange),
        window_(*exchange.fabric().window),
        lease_(window_.lease(bytes, stages)) {}

  /// Await this before the first write.
  auto room() {
    return exchange_.until([this] { return window_.is_free(lease_); });
  }

  /// Await this to end a stage. Then what each neighbour wrote in it can be read.
  auto meet() {
    window_.publish(lease_, ++stage_);
    exchange_.wake_neighbours();
    return exchange_.until([this] { return window_.all_reached(lease_, stage_); });
  }

  void release() {
    window_.release(lease_);
    exchange_.wake_neighbours();
  }

  /// `rank` is a neighbour's position in the group.
  [[nodiscard]] std::byte* area(int rank) const {
    return window_.area(exchange_.fabric().placement.index_of(rank), lease_);
  }

 private:
  Exchange& exchange_;
  HostWindow& window_;
  HostWindow::Lease lease_;
  std::size_t stage_ = 0;
};

}  // namespace gradwire

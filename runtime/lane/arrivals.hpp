// A group's GPU operations, from their submission until their work is queued on the streams.
//
// One whose tensor is still being computed is kept from negotiation: an uncomputed first layer
// would head the queue, and hold up all that is ready behind it. But a caller that waits to queue
// its own work behind the result would then wait for the GPU. So such an operation goes ahead
// uncomputed when it would overtake nothing, and gradwire's streams do the waiting.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "runtime/operation.hpp"

namespace gradwire {

class Arrivals {
 public:
  using Operations = std::vector<std::shared_ptr<Operation>>;

  void add(const std::shared_ptr<Operation>& operation);
  /// Its work is queued, or it has ended. May be repeated.
  void forget(Operation& operation);

  /// Whether none is being kept from negotiation.
  [[nodiscard]] bool empty() const { return by_source_.empty(); }
  /// Removes and returns those that may be negotiated. It asks only after the first of each stream.
  Operations take_ready(bool streams_can_wait);
  [[nodiscard]] Operations waiting() const;

  /// Whether a caller waits only for the slices of an agreed operation to be issued.
  [[nodiscard]] bool has_hurried_slices() const;

 private:
  using Queue = std::deque<std::shared_ptr<Operation>>;

  /// How many from the front go ahead for the sake of a caller that waits.
  [[nodiscard]] std::size_t count_hurried(const Queue& operations) const;

  std::map<const void*, Queue> by_source_;
  /// Those that have been taken, by priority.
  std::set<std::pair<int, const Operation*>> unqueued_;
  std::set<const Operation*> hurried_;
};

}  // namespace gradwire

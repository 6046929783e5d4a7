// The GPU operations whose tensors are still being computed. Negotiating one sooner would let an
// uncomputed first layer head the queue, and hold up all that is ready behind it.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "runtime/operation.hpp"

namespace gradwire {

class Arrivals {
 public:
  using Operations = std::vector<std::shared_ptr<Operation>>;

  void add(const std::shared_ptr<Operation>& operation);
  [[nodiscard]] bool empty() const { return by_source_.empty(); }
  /// Removes and returns those that have become ready. It asks only after the first of each stream.
  Operations take_ready();
  [[nodiscard]] Operations waiting() const;

 private:
  std::map<const void*, std::deque<std::shared_ptr<Operation>>> by_source_;
};

}  // namespace gradwire

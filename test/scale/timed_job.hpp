// Times operations of a simulated job over modelled links. The ranks share one buffer and the
// network carries no payloads, which is what lets hundreds of them fit in one process.
#pragma once

#include <string>
#include <vector>

#include "bench/replay/model.hpp"
#include "test/support/cluster.hpp"

namespace gradwire::test {

/// Of the slowest rank, and of the ranks that sent most.
struct Cost {
  double seconds = 0;
  double messages = 0;
  double negotiation_bytes = 0;
};

class TimedJob {
 public:
  TimedJob(int ranks, int ranks_per_host, const LinkModel& links, std::size_t most_elements);

  /// The least time in which any allreduce gets one float32 over the links.
  [[nodiscard]] double seconds_per_element() const { return seconds_per_element_; }

  /// Negotiation alone: every rank submits this many tensors with no elements, all at once.
  Cost negotiate(int tensors);
  Cost allreduce(std::size_t elements);
  /// A backward pass and the forward pass after it, as bench::replay_step plays them.
  Cost step(const bench::Model& model, bool clips);

 private:
  /// An operation on every rank.
  using Collective = std::vector<OperationPtr>;

  Collective submit(const std::string& name, std::size_t elements, int priority = 0,
                    bool in_norm = false);
  Collective submit_norm(const bench::Model& model);
  void wait(const Collective& collective);
  template <class Run>
  Cost measure(Run run);

  Cluster cluster_;
  TensorView buffer_;
  double seconds_per_element_;
};

}  // namespace gradwire::test

// Finds the rank that was last to submit, with no common clock. A vote ends at about the same time
// everywhere, so the last rank is the one that had waited least by then. The waits meet in the next
// vote's ballot.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "gradwire/runtime.hpp"
#include "runtime/negotiation/negotiator.hpp"

namespace gradwire {

class StragglerWatch {
 public:
  /// `rank` is a position in `job_ranks`.
  StragglerWatch(const std::vector<int>& job_ranks, int rank)
      : job_ranks_(job_ranks), rank_(rank) {}

  void fill(Ballot& ballot) const { ballot.shortest_wait = own_wait_; }

  /// Counts the previous vote's operations against their last rank, and times this vote's.
  void conclude(const Ballot& merged, const std::vector<AgreedOperation>& operations, TimePoint now,
                Stats& stats) {
    if (merged.shortest_wait != Wait{}) {
      stats.times_last[job_ranks_[merged.shortest_wait.rank]] += operations_;
    }
    operations_ = operations.size();
    own_wait_ = {};
    for (const AgreedOperation& agreed : operations) {
      if (!agreed.operation) continue;
      const auto waited = static_cast<std::uint64_t>((now - agreed.operation->submitted_at) /
                                                     std::chrono::microseconds(1));
      own_wait_ = std::min(own_wait_, {waited, rank_});
    }
  }

 private:
  const std::vector<int>& job_ranks_;
  int rank_;
  Wait own_wait_;
  std::size_t operations_ = 0;
};

}  // namespace gradwire

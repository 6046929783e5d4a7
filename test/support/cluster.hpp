// A whole job in one thread: production coordinators over the network in memory, on a made-up
// clock, stepped in a seeded random order.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "runtime/api/requests.hpp"
#include "runtime/coordinator.hpp"
#include "test/support/network.hpp"

namespace gradwire::test {

class Cluster {
 public:
  /// Ranks with equal `host_ids` share a host, and a window if the settings allow.
  Cluster(const std::vector<int>& host_ids, const Settings& settings, unsigned seed = 0);

  [[nodiscard]] int size() const { return static_cast<int>(coordinators_.size()); }
  [[nodiscard]] TimePoint now() const { return now_; }
  Coordinator& coordinator(int rank) { return coordinators_.at(rank); }
  [[nodiscard]] const std::string& log(int rank) const { return logs_.at(rank); }

  Request submit(int rank, Request request);
  std::shared_ptr<Completion> join(int rank);
  /// The rank is never stepped again, as after SIGSTOP.
  void stop(int rank) { stopped_.insert(rank); }

  /// Lets a little time pass, and steps most ranks.
  void tick();
  /// Ticks until `done`, for at most `limit` of made-up time. Returns `done`.
  bool run_until(const std::function<bool()>& done, Duration limit = std::chrono::seconds(20));
  void run_for(Duration time);

 private:
  std::mt19937 random_;
  Network network_;
  TimePoint now_{};
  std::vector<std::string> logs_;
  std::deque<Coordinator> coordinators_;
  std::vector<std::shared_ptr<Lane>> lanes_;
  std::set<int> stopped_;
};

}  // namespace gradwire::test

// A whole job in one thread: production coordinators over the network in memory, on a made-up
// clock. Each rank's own clock is off by some minutes.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/api/operations.hpp"
#include "runtime/coordinator.hpp"
#include "test/support/network.hpp"

namespace gradwire::test {

/// The host ids of ranks that each have a host to themselves.
std::vector<int> own_hosts(std::size_t ranks);

class Cluster {
 public:
  /// Ranks with equal `host_ids` share a host, and a ring if the settings allow. The seed decides
  /// how long each message takes, and when each rank steps.
  Cluster(const std::vector<int>& host_ids, const Settings& settings, unsigned seed = 0);
  /// For timing. Messages take what the model says, and a rank deals with each within a tick.
  Cluster(const std::vector<int>& host_ids, const Settings& settings, const LinkModel& model);

  [[nodiscard]] int size() const { return static_cast<int>(coordinators_.size()); }
  [[nodiscard]] TimePoint now() const { return now_; }
  [[nodiscard]] TimePoint now(int rank) const { return now_ + clock_offsets_[rank]; }
  Network& network() { return network_; }
  /// Of a cluster for timing.
  ModelledLinks& links() { return dynamic_cast<ModelledLinks&>(network_.links()); }
  Lane& lane(int rank) { return *lanes_.at(rank); }
  Coordinator& coordinator(int rank) { return coordinators_.at(rank); }
  [[nodiscard]] const std::string& log(int rank) const { return logs_.at(rank); }

  OperationPtr submit(int rank, OperationPtr operation);
  std::shared_ptr<Completion> send(int rank, TensorView input, int to, SendOptions options = {});
  std::shared_ptr<Completion> recv(int rank, TensorView out, std::optional<int> from, int tag = 0);
  std::shared_ptr<Completion> join(int rank);
  /// Runs `action` as that rank's coordinator does what it is given.
  void run(int rank, const std::function<void()>& action);
  /// The rank is not stepped any more once `after` has passed, as after SIGSTOP.
  void stop(int rank, Duration after = {}) { stops_at_.at(rank) = now_ + after; }

  /// Lets a little time pass, and steps some of the ranks.
  void tick();
  /// Ticks until `done`, for at most `limit` of made-up time. Returns `done`.
  bool run_until(const std::function<bool()>& done, Duration limit = std::chrono::seconds(20));
  void run_for(Duration time);
  /// Ticks until no message is under way and no rank has anything to do.
  void settle();

 private:
  void open_ranks(const Placement& placement, const Settings& settings);
  bool step(int rank);

  /// Set in a cluster for timing.
  std::optional<LinkModel> model_;
  std::mt19937 random_;
  Network network_;
  TimePoint now_{};
  std::vector<std::string> logs_;
  std::deque<Coordinator> coordinators_;
  std::vector<std::shared_ptr<Lane>> lanes_;
  std::vector<Duration> clock_offsets_;
  std::vector<TimePoint> stops_at_;
  std::uint64_t ticks_ = 0;
};

}  // namespace gradwire::test

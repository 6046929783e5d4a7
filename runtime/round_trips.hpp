// Measures the delay to the other hosts, for as long as the job sends anything.
//
// The time of a transfer cannot tell a long path from a long queue, so this pings. A ping on an
// idle link can lower the delay, or confirm it. It cannot raise it, since others may be using the
// link just then. For that the window is closed in mid-transfer: when the rate has fallen, which
// may be for a longer path, and otherwise so seldom that it costs a hundredth of the link.
#pragma once

#include <cstdint>
#include <map>

#include "collectives/topology.hpp"
#include "runtime/service.hpp"

namespace gradwire {

class RoundTrips {
 public:
  static constexpr Channel kChannel = UINT64_MAX;

  RoundTrips(ServiceHost& host, const Topology& topology, Duration first_delay);

  /// One way.
  [[nodiscard]] Duration delay_to(int rank) const;
  [[nodiscard]] Duration longest_delay() const { return longest_; }
  /// Changes whenever a delay does.
  [[nodiscard]] std::uint64_t version() const { return version_; }

  /// `unattended` is for how long the message may have lain here unread.
  void on_message(int source, ConstBytes body, Duration unattended);
  void step();
  [[nodiscard]] PollHint poll_hint() const;

 private:
  struct Path {
    Duration delay{};
    /// The first of two also opens the connection, and lets the queues drain.
    int pings_left = 0;
    TimePoint pinged_at{};
  };

  void start(bool closes_window);
  void ping(int host, Path& path);
  void on_echo(int host, Path& path, Duration unattended);
  void end();

  ServiceHost& host_;
  const Topology& topology_;
  /// By host. Of many hosts only some are measured, and the rest taken to be the farthest.
  std::map<int, Path> paths_;
  Duration longest_{};
  std::uint64_t version_ = 0;

  /// The measurement under way, or the last.
  std::uint64_t number_ = 0;
  TimePoint began_{};
  int paths_left_ = 0;
  bool has_closed_window_ = false;
  bool is_in_doubt_ = false;
  std::uint64_t transfers_before_ = 0;

  /// Since the last one that left no doubt.
  TimePoint sure_at_{};
  double highest_rate_ = 0;
};

}  // namespace gradwire

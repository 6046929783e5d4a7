// Measures the rate at which this rank's link drains, from the transfers that cross it, and says
// how much room the window needs beyond the link's delay.
#pragma once

#include <array>
#include <cstddef>

#include "common/time.hpp"

namespace gradwire {

/// A transfer that has ended.
struct Transit {
  /// To or from other hosts, whichever was more.
  std::size_t link_bytes = 0;
  /// How often its bytes, or an answer to them, crossed a link one after another.
  int hops = 1;
  /// What it took, what it would take with no queue, and what the window allowed for.
  Duration taken{};
  Duration delay{};
  Duration allowed{};
};

class Pacer {
 public:
  /// It starts low, so that a slow link is never flooded, and doubles its way up.
  Pacer(int local_ranks, Duration delay);

  /// The peers may learn of the next transfers from now on, and so begin them before this rank.
  void on_announce(TimePoint now) { announced_at_ = now; }
  /// A transfer has begun on an idle link.
  void on_busy(TimePoint now);
  void on_finish(TimePoint now, const Transit& transit, bool was_last);
  /// The rate so far was that of a window too small for its path.
  void start_over() { is_growing_ = true; }

  /// This rank's share of the link, in bytes a second.
  [[nodiscard]] double link_rate() const { return link_rate_; }
  [[nodiscard]] bool is_growing() const { return is_growing_; }
  /// How many times the link's delay the window holds. Only an excess can find a higher rate.
  [[nodiscard]] double gain() const { return is_growing_ ? 2 : 1.3; }
  /// What each hop holds on account of recent pauses, in which the link ran dry.
  [[nodiscard]] double slack_seconds() const { return slack_seconds_; }

 private:
  void note_gap(Duration gap, const Transit& transit);
  void end_sample();

  double link_rate_;
  bool is_growing_ = true;
  double slack_seconds_ = 0;

  TimePoint counted_until_{};
  TimePoint announced_at_ = TimePoint::max();
  /// How long the peers may have been sending when the link last stopped being idle.
  Duration head_start_{};
  bool is_first_to_end_ = true;

  Duration sample_time_{};
  std::size_t sample_bytes_ = 0;
  bool sample_was_late_ = false;
  std::array<double, 4> samples_{};
  std::size_t sample_count_ = 0;
};

}  // namespace gradwire

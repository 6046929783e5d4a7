// Sizes slices, the window and the coordinator's naps from the rate at which the link drains.
//
// The window holds at most a few milliseconds of traffic: enough that the link stays full while the
// coordinator sleeps, and so little that an urgent tensor does not queue for long behind it. It
// widens while pauses let the link run dry, as they do when training leaves no core free.
#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "common/time.hpp"
#include "scheduler/slice_queue.hpp"

namespace gradwire {

/// What the user has fixed. The pacer chooses the rest.
struct PaceSettings {
  std::optional<std::size_t> slice_bytes{};
  std::optional<std::size_t> fusion_bytes{};
  std::optional<std::size_t> window_bytes{};
};

struct JobShape {
  int ranks = 1;
  int hosts = 1;
  /// The ranks that share this host's link.
  int local_ranks = 1;
  /// One way, for a small message.
  Duration latency{};
};

class Pacer {
 public:
  Pacer(JobShape shape, PaceSettings settings);

  /// The peers may learn of the next transfers from now on, and so begin them before this rank.
  void on_announce(TimePoint now) { announced_at_ = now; }
  /// A transfer has begun.
  void on_start(TimePoint now);
  /// One has ended, after moving `link_bytes` to or from other hosts, whichever was more.
  void on_finish(TimePoint now, std::size_t link_bytes);

  /// This rank's share of the link, in bytes a second.
  [[nodiscard]] double link_rate() const { return link_rate_; }
  /// The size at which a message to one peer travels best.
  [[nodiscard]] std::size_t message_bytes() const { return message_bytes_; }
  /// The size of an allreduce's slice, which is cut into a message for each rank.
  [[nodiscard]] std::size_t slice_bytes() const { return slice_bytes_; }
  [[nodiscard]] SliceLimits limits(std::size_t slice_bytes) const {
    return {slice_bytes, settings_.fusion_bytes.value_or(slice_bytes)};
  }
  /// The bytes of slices to keep in flight.
  [[nodiscard]] std::size_t window_bytes() const { return window_bytes_; }

  /// How long the link stays busy unattended with `bytes` in flight. Zero if polling must go on.
  [[nodiscard]] Duration nap(std::size_t bytes) const;

 private:
  void note_gap(Duration gap);
  void resize();

  JobShape shape_;
  PaceSettings settings_;
  double link_rate_;
  std::size_t message_bytes_ = 0;
  std::size_t slice_bytes_ = 0;
  std::size_t window_bytes_ = 0;
  /// The link is too fast for napping.
  bool polls_ = false;

  /// What the window holds on account of recent pauses.
  double slack_seconds_ = 0;

  int in_flight_ = 0;
  TimePoint counted_until_{};
  TimePoint announced_at_ = TimePoint::max();
  /// How long the peers may have been sending when the link last stopped being idle.
  Duration head_start_{};
  Duration sample_time_{};
  std::size_t sample_bytes_ = 0;
  std::array<double, 4> samples_{};
  std::size_t sample_count_ = 0;
};

}  // namespace gradwire

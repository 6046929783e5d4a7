// What a rank has in flight over its link: one budget, and one order of priorities, for the groups,
// the stores and the sends together.
//
// The window holds the link's rate times its delay, and a few milliseconds more: enough that the
// link stays full while the coordinator sleeps, and so little that an urgent tensor does not queue
// for long behind it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "scheduler/pacer.hpp"
#include "scheduler/slice_queue.hpp"

namespace gradwire {

/// Up to this size MPI over TCP sends at once. A larger message waits for a handshake. Messages are
/// planned a little smaller, since parts are not quite even.
inline constexpr std::size_t kMostEagerBytes = (std::size_t{64} << 10) - 128;
inline constexpr std::size_t kEagerBytes = std::size_t{63} << 10;
/// From this delay on, a hop costs more than a message does.
inline constexpr Duration kLongDelay = std::chrono::milliseconds(1);

/// What the user has fixed. The rest follows the link.
struct PaceSettings {
  std::optional<std::size_t> slice_bytes{};
  std::optional<std::size_t> fusion_bytes{};
  std::optional<std::size_t> window_bytes{};

  [[nodiscard]] SliceLimits limits(std::size_t slice) const {
    return {slice, fusion_bytes.value_or(slice)};
  }
};

struct JobShape {
  int ranks = 1;
  int hosts = 1;
  /// The ranks that share this host's link.
  int local_ranks = 1;
  /// One way, for a small message, as the ranks found it at the start. The same on all.
  Duration latency{};
};

/// The slice of a group on one host.
std::size_t host_slice_bytes(int ranks);

class Flow;

class Window {
 public:
  explicit Window(JobShape job) : pacer_(job.local_ranks, job.latency) {}

  [[nodiscard]] Pacer& pacer() { return pacer_; }
  [[nodiscard]] bool idle() const { return transfers_ == 0; }
  /// How many transfers have ever begun.
  [[nodiscard]] std::uint64_t begun() const { return begun_; }
  /// While it is closed the queues drain, since each flow keeps only one transfer under way.
  void set_closed(bool closed) { is_closed_ = closed; }

 private:
  friend class Flow;

  Pacer pacer_;
  /// Those that hold or want some of it.
  std::vector<const Flow*> flows_;
  std::size_t transfers_ = 0;
  std::uint64_t begun_ = 0;
  bool is_closed_ = false;
};

/// One sender's use of the window. It counts in the sender's own bytes, such as those of slices,
/// and learns what they put on the link. On one host it takes nothing of the window.
///
/// A flow with nothing in flight must be let start a transfer, whatever room() says. Then none
/// starves, and ranks that favour different flows cannot deadlock.
class Flow {
 public:
  struct Transfer {
    std::size_t bytes = 0;
    std::size_t link_bytes = 0;
    int hops = 1;
    /// Whether it had a message of more than kMostEagerBytes, whose hop takes three.
    bool shook_hands = false;
    TimePoint began{};
  };

  /// `shape` is that of the ranks that it goes to.
  Flow(Window& window, JobShape shape, PaceSettings settings);
  /// It gives up the transfers whose end it has not heard of.
  ~Flow();
  Flow(const Flow&) = delete;
  Flow& operator=(const Flow&) = delete;

  /// One way, to the farthest of its peers.
  void set_delay(Duration delay) { delay_ = delay; }

  /// The size at which a message to one peer travels best.
  [[nodiscard]] std::size_t message_bytes() const;
  /// The size of an allreduce's slice, which is cut into a message for each rank.
  [[nodiscard]] std::size_t slice_bytes() const;
  /// What it may have in flight when it has the link to itself.
  [[nodiscard]] std::size_t window_bytes() const;
  /// Its two parts: what is in queues, and what is on its way in each hop of its transfers.
  [[nodiscard]] std::size_t queued_bytes() const;
  [[nodiscard]] std::size_t bytes_in_a_delay() const;
  /// The fraction of the window that the other flows leave to transfers of this priority.
  [[nodiscard]] double share(int priority) const;

  [[nodiscard]] std::size_t bytes_in_flight() const { return bytes_in_flight_; }
  void on_start(TimePoint now, std::size_t bytes);
  void on_finish(TimePoint now, const Transfer& transfer);
  /// Tells the other flows what it needs: all of the window if it `is_backlogged`, and else what it
  /// holds. Call it after each turn of starting and finishing.
  void demand(int priority, bool is_backlogged);

  /// How long the link stays busy unattended with `bytes` in flight. Zero if polling must go on.
  [[nodiscard]] Duration nap(std::size_t bytes) const;

 private:
  [[nodiscard]] bool uses_link() const { return shape_.hosts > 1; }
  [[nodiscard]] double ideal_message_bytes() const;
  /// Whether the link is too fast for napping.
  [[nodiscard]] bool polls() const;
  [[nodiscard]] double hop_delay_seconds() const;
  [[nodiscard]] double hop_queue_seconds() const;

  Window& window_;
  JobShape shape_;
  PaceSettings settings_;
  Duration delay_;

  /// Of recent transfers: the bytes on the link in one hop, for each of their own.
  double load_;
  int hops_ = 1;
  bool shakes_hands_ = false;

  std::size_t bytes_in_flight_ = 0;
  std::size_t transfers_ = 0;
  int priority_ = 0;
  double demand_ = 0;
};

}  // namespace gradwire

// One rank's state machine. It has no thread and no clock: whoever calls step() tells it the time.
// One thread at a time may use it.
#pragma once

#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <vector>

#include "collectives/device/port.hpp"
#include "collectives/topology.hpp"
#include "collectives/transport/transport.hpp"
#include "runtime/heartbeat.hpp"
#include "runtime/round_trips.hpp"
#include "runtime/watchdog.hpp"

namespace gradwire {

class Lane;
class TraceFile;

struct Placement {
  /// For each rank, a number that the ranks of its host share.
  std::vector<int> host_ids;
  /// See JobShape.
  Duration latency{};
  /// The most that the kernel keeps in flight on one TCP connection, or 0 if that is unknown.
  std::size_t socket_buffer_bytes = 0;
};

class Coordinator final : public ServiceHost {
 public:
  /// The first channel to be reserved, for the lane of the whole job.
  static constexpr Channel kJobChannel = Watchdog::kChannel + 1;

  Coordinator(Transport& transport, Placement placement, Settings settings, Log log);

  /// Every rank reserves the same channels in the same order, whether or not it opens them.
  Channel reserve_channel() { return ++last_channel_; }
  /// The coordinator drops a service once it has finished.
  void open(Channel channel, std::shared_ptr<Service> service);
  /// Opens the lane of the group `ranks`. Live groups need distinct `tag_block`s.
  std::shared_ptr<Lane> open_lane(Channel channel, std::vector<int> ranks, int tag_block);
  /// `file` is null on all ranks but the first.
  void open_timeline(Channel channel, std::shared_ptr<TraceFile> file,
                     std::function<TimePoint()> clock);
  [[nodiscard]] bool is_open(Channel channel) const { return services_.contains(channel); }

  /// In place of the job's, for one channel's waits. Zero means never.
  void set_timeout(Channel channel, Duration timeout) { watchdog_.set_timeout(channel, timeout); }

  /// Runs `action` at time `now`. As in step, what it throws fails the job.
  void run(TimePoint now, const std::function<void()>& action);
  /// Does a bounded amount of work, and returns whether there was any.
  bool step(TimePoint now, bool polls = true);
  [[nodiscard]] PollHint poll_hint() const;

  void tell_services_of_join(bool joined);
  /// Leaves one channel, if it is open, or all.
  void leave(Channel channel);
  void leave();
  [[nodiscard]] bool finished() const { return services_.empty(); }

  /// The first failure sticks, ends everything pending, and is sent to the other ranks.
  void fail(const std::exception_ptr& cause);
  [[nodiscard]] const std::exception_ptr& failure() const { return failure_; }

  /// The callbacks of operations that have ended. Run them with no lock held.
  Completion::Calls take_callbacks() { return std::exchange(callbacks_, {}); }
  /// Grows whenever an operation ends.
  [[nodiscard]] std::uint64_t completions() const { return completions_; }

  [[nodiscard]] const Topology& topology() const { return topology_; }
  [[nodiscard]] const Settings& settings() const { return settings_; }

  [[nodiscard]] int rank() const override { return topology_.rank(); }
  [[nodiscard]] JobShape shape() const override;
  [[nodiscard]] bool shares_host(int peer) const override { return topology_.is_neighbour(peer); }
  [[nodiscard]] PaceSettings pace_settings() const override { return settings_.pace; }
  [[nodiscard]] Policy policy() const override { return settings_.policy; }
  Window& window() override { return window_; }
  [[nodiscard]] Duration delay_to(int peer) const override { return round_trips_.delay_to(peer); }
  [[nodiscard]] Duration longest_delay() const override { return round_trips_.longest_delay(); }
  [[nodiscard]] std::uint64_t delays_version() const override { return round_trips_.version(); }
  void rouse(Channel channel) override;
  [[nodiscard]] TimePoint now() const override { return now_; }
  [[nodiscard]] TimePoint last_news() const override { return last_news_; }
  void post(int peer, WireWriter message) override;
  void begin(const std::shared_ptr<Completion>& completion) override;
  void finish(Completion& completion, std::exception_ptr error) override;
  Stats& stats() override { return stats_; }
  gpu::Port& gpu() override { return gpu_; }
  Timeline* timeline() override;

 private:
  void deliver(int source, ConstBytes message);
  bool step_services();
  void warn_of_small_socket_buffers();

  Transport& transport_;
  Placement placement_;
  Topology topology_;
  Settings settings_;
  Log log_;
  gpu::Port gpu_;
  Window window_;
  RoundTrips round_trips_;
  Heartbeat heartbeat_;
  Watchdog watchdog_;
  Transport::Deliver deliver_;

  Services services_;
  /// Those that are not at rest.
  Services awake_;
  TimePoint next_sweep_{};
  std::weak_ptr<Timeline> timeline_;
  Channel last_channel_ = Watchdog::kChannel;
  std::deque<std::vector<std::byte>> to_self_;
  TimePoint now_{};
  TimePoint last_news_{};
  /// When the transport last had nothing to deliver.
  std::optional<TimePoint> caught_up_at_;
  Stats stats_;
  std::exception_ptr failure_;
  /// Given up when the job fails, so that it can say so even if memory has run out.
  Memory reserve_;
  std::vector<std::shared_ptr<Completion>> unfinished_;
  Completion::Calls callbacks_;
  std::uint64_t completions_ = 0;
};

}  // namespace gradwire

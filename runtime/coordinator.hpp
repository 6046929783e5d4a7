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
#include "runtime/watchdog.hpp"

namespace gradwire {

class Lane;
class TraceFile;

struct Placement {
  /// For each rank, a number that the ranks of its host share.
  std::vector<int> host_ids;
  Duration latency{};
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

  /// Runs `action` at time `now`. As in step, what it throws fails the job.
  void run(TimePoint now, const std::function<void()>& action);
  /// Does a bounded amount of work, and returns whether there was any.
  bool step(TimePoint now);
  [[nodiscard]] PollHint poll_hint() const;

  void tell_services_of_join(bool joined);
  /// Leaves one channel, if it is open, or all.
  void leave(Channel channel);
  void leave();
  [[nodiscard]] bool finished() const { return services_.empty(); }

  /// The first failure sticks, ends everything pending, and is sent to the other ranks.
  void fail(const std::exception_ptr& error);
  [[nodiscard]] const std::exception_ptr& failure() const { return failure_; }

  /// The callbacks of operations that have ended. Run them with no lock held.
  std::vector<std::function<void()>> take_callbacks() { return std::exchange(callbacks_, {}); }
  /// Grows whenever an operation ends.
  [[nodiscard]] std::uint64_t completions() const { return completions_; }

  [[nodiscard]] const Topology& topology() const { return topology_; }
  [[nodiscard]] const Settings& settings() const { return settings_; }

  [[nodiscard]] int rank() const override { return topology_.rank(); }
  [[nodiscard]] JobShape shape() const override;
  [[nodiscard]] bool shares_host(int peer) const override { return topology_.is_neighbour(peer); }
  [[nodiscard]] PaceSettings pace_settings() const override { return settings_.pace; }
  [[nodiscard]] Policy policy() const override { return settings_.policy; }
  [[nodiscard]] TimePoint now() const override { return now_; }
  [[nodiscard]] TimePoint last_news() const override { return last_news_; }
  void post(int peer, WireWriter message) override;
  void finish(Completion& completion, std::exception_ptr error) override;
  Stats& stats() override { return stats_; }
  gpu::Port& gpu() override { return gpu_; }
  Timeline* timeline() override;

 private:
  void deliver(int source, ConstBytes message);
  bool step_services();

  Transport& transport_;
  Placement placement_;
  Topology topology_;
  Settings settings_;
  Log log_;
  gpu::Port gpu_;
  Watchdog watchdog_;
  Transport::Deliver deliver_;

  Services services_;
  std::weak_ptr<Timeline> timeline_;
  Channel last_channel_ = Watchdog::kChannel;
  std::deque<std::vector<std::byte>> to_self_;
  TimePoint now_{};
  TimePoint last_news_{};
  Stats stats_;
  std::exception_ptr failure_;
  std::vector<std::function<void()>> callbacks_;
  std::uint64_t completions_ = 0;
};

}  // namespace gradwire

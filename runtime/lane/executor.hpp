// Issues a group's slices in the agreed order, keeps its share of the window in flight, and reports
// the operations that end.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "collectives/exchange.hpp"
#include "runtime/lane/runner.hpp"
#include "runtime/service.hpp"
#include "scheduler/device_pacer.hpp"
#include "scheduler/slice_order.hpp"

namespace gradwire {

class Executor {
 public:
  using OnEnd = std::function<void(Operation&, std::exception_ptr)>;
  using OnIssue = std::function<void(const RunningSlice&)>;

  /// `on_queued` hears that all of an operation's work is queued on the GPU.
  Executor(ServiceHost& host, Fabric& fabric, gpu::Link& link, OnEnd on_end,
           std::function<void(Operation&)> on_queued);

  [[nodiscard]] PlanRules& rules() { return rules_; }
  [[nodiscard]] NormTable& norms() { return norms_; }

  /// Writes this rank's promise and slice size into a ballot for a vote of `steps` hops.
  void fill(Ballot& ballot, int steps);
  /// Whether the slices under way no longer suit the link, which only a vote can change.
  [[nodiscard]] bool wants_other_slices() const;
  void admit(const Ballot& merged, std::vector<AgreedOperation>&& operations);

  /// Shows each slice to `on_issue` from now on, so that the ranks' orders can be compared.
  void watch(OnIssue on_issue) { on_issue_ = std::move(on_issue); }

  /// `is_hurried`: a caller waits for slices to be queued on the GPU, and NCCL's window gives way.
  bool step(bool is_hurried = false);
  [[nodiscard]] bool idle() const { return running_.empty(); }
  [[nodiscard]] bool is_on_last_slice() const {
    return in_flight_.size() == 1 && !schedule_.ready();
  }
  [[nodiscard]] PollHint poll_hint() const;

  /// When a slice last moved, if any is unfinished.
  [[nodiscard]] std::optional<TimePoint> waiting_since() const;
  /// This rank's operations that are agreed and unfinished, oldest first.
  [[nodiscard]] std::vector<std::shared_ptr<Operation>> operations() const;

 private:
  struct InFlight {
    InFlight(Fabric& fabric, std::uint64_t position, Slice issued)
        : slice(std::move(issued)), exchange(fabric, position) {}
    Slice slice;
    Exchange exchange;
    const RunningOperation* first = nullptr;
    TimePoint issued_at{};
    TimePoint encoded_at{};
    ProfilerRange range;
  };

  /// Adds what the scheduler must queue for it to `batch`.
  void start(OperationId id, const PlanContext& context, std::vector<QueuedOperation>& batch);
  /// Ends an operation whose inputs rode in the ballots.
  void finish_at_once(OperationId id);
  void follow_delays();
  [[nodiscard]] bool is_on_device(const RunningOperation& running) const {
    return running.runner == device_runner_.get();
  }
  [[nodiscard]] bool has_room(bool is_hurried) const;
  void issue();
  void enter_window(const Slice& slice);
  void leave_window(InFlight& ended);
  void trace(Timeline& timeline, InFlight& ended) const;
  void retire(std::unique_ptr<InFlight>& place);

  ServiceHost& host_;
  Fabric& fabric_;
  gpu::Link& link_;
  OnEnd on_end_;
  OnIssue on_issue_;

  PlanRules rules_;
  std::unique_ptr<Runner> host_runner_;
  std::unique_ptr<Runner> device_runner_;
  NormTable norms_;
  SliceOrder schedule_;
  Flow flow_;
  std::uint64_t delays_version_ = 0;
  std::size_t announced_slice_bytes_ = 0;
  int priority_ = 0;
  DevicePacer nccl_pacer_;
  std::unordered_map<OperationId, RunningOperation> running_;
  OperationId next_id_ = 0;
  /// From the oldest slice in flight on. Those that have ended out of turn are null.
  std::deque<std::unique_ptr<InFlight>> in_flight_;
  /// Slices that are cut for NCCL have a window of their own.
  std::size_t nccl_bytes_in_flight_ = 0;
  std::size_t nccl_slices_in_flight_ = 0;
  std::size_t device_slices_in_flight_ = 0;
  TimePoint last_progress_{};
  /// The end of the time that Stats::seconds_in_transfer has counted.
  TimePoint counted_until_{};
  /// The one being issued. It is a member so that its memory is reused.
  RunningSlice slice_;
};

}  // namespace gradwire

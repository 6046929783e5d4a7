// The operations of one group of ranks: negotiation, then the schedule, then the exchange. Lanes
// share only the transport and the window, so a stalled one holds up no other.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/lane/arrivals.hpp"
#include "runtime/lane/executor.hpp"
#include "runtime/lane/norm_gate.hpp"
#include "runtime/lane/pending_names.hpp"
#include "runtime/lane/point_to_point.hpp"
#include "runtime/negotiation/negotiator.hpp"
#include "runtime/negotiation/straggler_watch.hpp"
#include "runtime/negotiation/voting.hpp"
#include "runtime/residuals/collector.hpp"
#include "runtime/service.hpp"

namespace gradwire {

class Lane final : public Service {
 public:
  Lane(ServiceHost& host, Channel channel, std::shared_ptr<gpu::Link> link,
       std::unique_ptr<Fabric> fabric, bool allreduce_by_library);

  /// Call these before the first operation, with the same rules on every rank.
  [[nodiscard]] Fabric& fabric() { return *fabric_; }
  [[nodiscard]] PlanRules& rules() { return executor_.rules(); }

  /// The one member that any thread may use. Claim an operation's name before submitting it.
  [[nodiscard]] PendingNames& names() { return names_; }
  [[nodiscard]] Executor& executor() { return executor_; }
  [[nodiscard]] ResidualTable& residuals() { return residuals_; }
  [[nodiscard]] ResidualCollector& collector() {
    host_.rouse(channel_);
    return collector_;
  }
  [[nodiscard]] const gpu::Link& link() const { return *link_; }

  void submit(const std::shared_ptr<Operation>& operation);
  void submit(const std::shared_ptr<Message>& message);
  /// `completion` ends when every rank has joined, with the last one as its only received split.
  void join(const std::shared_ptr<Completion>& completion);

  void on_message(int source, ConstBytes body) override;
  bool step() override;
  [[nodiscard]] PollHint poll_hint() const override;
  [[nodiscard]] bool is_at_rest() const override;
  [[nodiscard]] std::optional<TimePoint> waiting_since() const override;
  void investigate() override { negotiator_.announce_all(); }
  [[nodiscard]] std::string describe_wait() const override;
  void leave() override;
  [[nodiscard]] bool finished() const override;
  void fail(const std::exception_ptr& error) override;

 private:
  [[nodiscard]] bool is_busy() const;
  [[nodiscard]] bool wants_vote() const;
  void negotiate(const std::shared_ptr<Operation>& operation);
  /// Whether some operation that was submitted has not been put forward yet.
  [[nodiscard]] bool holds_back() const { return !arrivals_.empty() || !norm_gate_.empty(); }
  bool negotiate_held_back();
  bool announce_leaving();
  /// Why nothing may be submitted, or null.
  [[nodiscard]] std::exception_ptr refusal() const;
  void conclude_vote(Ballot& merged);
  void trace(Timeline& timeline, const Operation& operation) const;
  void on_queued(Operation& operation);
  void refuse(Operation& operation, std::exception_ptr error);
  void end(Operation& operation, std::exception_ptr error);
  void end_join(std::exception_ptr error);
  void refuse_join_if_ranks_left();
  void refuse_receives_if_alone();
  [[nodiscard]] bool has_just_drained() const;

  ServiceHost& host_;
  Channel channel_;
  std::unique_ptr<Fabric> fabric_;
  std::shared_ptr<gpu::Link> link_;
  PendingNames names_;
  Arrivals arrivals_;
  NormGate norm_gate_;
  Negotiator negotiator_;
  Voting voting_;
  StragglerWatch stragglers_;
  Executor executor_;
  ResidualTable residuals_;
  ResidualCollector collector_;
  PointToPoint messages_;

  std::shared_ptr<Completion> join_;
  TimePoint joined_at_{};
  bool leaving_ = false;
  bool has_announced_leaving_ = false;
  bool has_announced_draining_ = false;
  RankSet drained_;
  bool everyone_left_ = false;
  TimePoint vote_began_{};
  TimePoint last_vote_{};
  std::exception_ptr failure_;
};

}  // namespace gradwire

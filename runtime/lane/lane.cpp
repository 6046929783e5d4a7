#include "runtime/lane/lane.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "collectives/device/link.hpp"
#include "runtime/timeline/timeline.hpp"

namespace gradwire {
namespace {

using namespace std::chrono_literals;

// A rank with nothing pending could only say no. Keeping its answer back for a moment lets its
// next tensor ride on the vote that a quicker rank has already started.
constexpr Duration kIdleAnswerDelay = 2ms;
// A rank that has left starts a vote this often, so that a peer which stops is noticed.
constexpr Duration kHeartbeat = 250ms;
constexpr Duration kNapInVote = 400us;
constexpr std::size_t kMaxLinesInReport = 12;

}  // namespace

Lane::Lane(ServiceHost& host, Channel channel, std::shared_ptr<gpu::Link> link,
           std::unique_ptr<Fabric> fabric)
    : host_(host),
      fabric_(std::move(fabric)),
      link_(std::move(link)),
      negotiator_(fabric_->job_ranks, fabric_->placement.rank()),
      voting_(host, channel, fabric_->job_ranks, fabric_->placement.rank()),
      stragglers_(fabric_->job_ranks, fabric_->placement.rank()),
      executor_(
          host, *fabric_, *link_,
          [this](Operation& operation, std::exception_ptr error) {
            end(operation, std::move(error));
          },
          [this](Operation& operation) { on_queued(operation); }),
      residuals_(host.gpu()),
      collector_(host, channel, fabric_->job_ranks, fabric_->placement.rank(), residuals_) {}

// The streams keep the next operation of this name behind this one.
void Lane::on_queued(Operation& operation) {
  arrivals_.forget(operation);
  residuals_.end_use(operation, /*failed=*/false);
  names_.free(operation.name);
}

void Lane::trace(Timeline& timeline, const Operation& operation) const {
  const bool encodes = operation.descriptor.compression.enabled();
  timeline.record(is_unnamed(operation.name) ? "unnamed" : operation.name,
                  to_string(operation.descriptor), operation.submitted_at,
                  {{"waiting for other ranks", operation.submitted_at},
                   {"negotiating", operation.negotiating_at},
                   {"queued", operation.agreed_at},
                   {"encoding", encodes ? operation.issued_at : Timeline::kNever},
                   {"in transfer", operation.encoded_at}});
}

void Lane::refuse(Operation& operation, std::exception_ptr error) {
  if (operation.descriptor.in_norm) executor_.norms().forget(operation.name);
  end(operation, std::move(error));
}

void Lane::end(Operation& operation, std::exception_ptr error) {
  if (operation.done()) return;
  norm_gate_.settle(operation);
  if (Timeline* timeline = host_.timeline()) trace(*timeline, operation);
  operation.stage.end();
  operation.input = {};
  operation.out.reset();
  residuals_.end_use(operation, error != nullptr);
  if (operation.descriptor.device != DeviceKind::kHost) arrivals_.forget(operation);
  if (operation.hold_up) {
    names_.release({});
  } else {
    names_.release(operation.name);
  }
  ++host_.stats().operations;
  host_.finish(operation, std::move(error));
}

void Lane::submit(const std::shared_ptr<Operation>& operation) {
  std::exception_ptr error = failure_;
  if (!error && (leaving_ || join_)) {
    error = std::make_exception_ptr(StateError(
        leaving_ ? "this rank has shut down, or removed the group, and can submit nothing more"
                 : "this rank has called join, and can submit nothing until that returns"));
  }
  operation->submitted_at = host_.now();
  if (!error) error = residuals_.begin_use(*operation);
  if (error) return end(*operation, error);
  negotiator_.number(*operation);
  norm_gate_.add(*operation);
  if (!operation->readiness) return negotiate(operation);
  operation->stage.enter("waiting for its stream", operation->name);
  arrivals_.add(operation);
}

void Lane::negotiate(const std::shared_ptr<Operation>& operation) {
  operation->stage.enter("waiting and negotiating", operation->name);
  if (norm_gate_.keeps(operation)) return;
  std::exception_ptr error = executor_.norms().check(*operation);
  if (!error) error = negotiator_.add(operation);
  if (error) refuse(*operation, error);
}

// A join or a leave is held back until all that was submitted before it has been put forward.
bool Lane::negotiate_held_back() {
  Arrivals::Operations ready = arrivals_.take_ready(link_->uses_nccl());
  for (auto& operation : norm_gate_.take_ready()) ready.push_back(std::move(operation));
  for (const auto& operation : ready) negotiate(operation);
  if (!holds_back() && join_) negotiator_.join();
  if (!holds_back() && leaving_) negotiator_.leave();
  return !ready.empty();
}

void Lane::join(const std::shared_ptr<Completion>& completion) {
  if (failure_) return host_.finish(*completion, failure_);
  if (leaving_ || join_) {
    const StateError error("this rank has already called join, or has shut down");
    return host_.finish(*completion, std::make_exception_ptr(error));
  }
  join_ = completion;
  collector_.on_join(true);
  joined_at_ = host_.now();
  refuse_join_if_ranks_left();
  if (join_ && !holds_back()) negotiator_.join();
}

void Lane::end_join(std::exception_ptr error) {
  collector_.on_join(false);
  if (join_) host_.finish(*std::exchange(join_, nullptr), std::move(error));
}

void Lane::refuse_join_if_ranks_left() {
  if (!join_ || negotiator_.left().empty()) return;
  end_join(std::make_exception_ptr(
      PeerError(fmt::format("join needs {}, which shut down or exited without calling it",
                            negotiator_.name_ranks(negotiator_.left())))));
}

void Lane::leave() {
  collector_.leave();
  if (!std::exchange(leaving_, true) && !holds_back()) negotiator_.leave();
}

bool Lane::finished() const { return everyone_left_ && executor_.idle(); }

void Lane::on_message(int source, ConstBytes body) {
  WireReader reader(body);
  const auto mark = reader.fixed<std::uint8_t>();
  if (mark == Voting::kMark) return voting_.on_message(reader.rest());
  WireReader::require(mark == ResidualCollector::kMark);
  collector_.on_message(source, reader.rest());
}

bool Lane::is_busy() const {
  return negotiator_.is_waiting() || !executor_.idle() || join_ || leaving_;
}

bool Lane::wants_vote() const {
  if (voting_.active_since() || everyone_left_) return false;
  if (negotiator_.has_news()) return true;
  if (const auto called = voting_.called_since()) {
    return is_busy() || host_.now() - *called >= kIdleAnswerDelay;
  }
  return leaving_ && host_.now() - last_vote_ >= kHeartbeat;
}

bool Lane::step() {
  bool progressed = holds_back() && negotiate_held_back();
  // A peer that calls may only be a moment ahead. If this rank's last slice ends now, it can hold
  // its answer for its own next tensor, and save the vote.
  if (voting_.called_since() && executor_.is_on_last_slice()) progressed |= executor_.step();
  if (wants_vote()) {
    Ballot ballot = negotiator_.take_ballot();
    executor_.fill(ballot, voting_.steps());
    stragglers_.fill(ballot);
    voting_.enter(std::move(ballot));
    vote_began_ = host_.now();
    progressed = true;
  }
  if (const auto merged = voting_.advance()) {
    conclude_vote(*merged);
    progressed = true;
  }
  progressed |= !executor_.idle() && executor_.step(arrivals_.has_hurried_slices());
  progressed |= collector_.step();
  if (finished()) link_->close();
  return progressed;
}

void Lane::conclude_vote(const Ballot& merged) {
  last_vote_ = host_.now();
  Verdicts verdicts = negotiator_.apply(merged);
  // Running out of data sooner than the others is no stall while they are still training.
  if (!verdicts.agreed.empty()) joined_at_ = host_.now();
  for (const AgreedOperation& agreed : verdicts.agreed) {
    if (!agreed.operation) continue;
    norm_gate_.settle(*agreed.operation);
    agreed.operation->negotiating_at = vote_began_;
    agreed.operation->agreed_at = host_.now();
    agreed.operation->stage.enter("queued", agreed.operation->name);
  }
  stragglers_.conclude(merged, verdicts.agreed, host_.now(), host_.stats());
  for (const auto& [operation, error] : verdicts.refused) refuse(*operation, error);
  executor_.admit(merged, std::move(verdicts.agreed));
  if (verdicts.last_to_join) executor_.norms().clear();
  if (verdicts.last_to_join && join_) {
    join_->received_splits = {*verdicts.last_to_join};
    residuals_.count_join();
    end_join(nullptr);
  }
  refuse_join_if_ranks_left();
  everyone_left_ = negotiator_.left().count() == fabric_->placement.size();
}

PollHint Lane::poll_hint() const {
  PollHint poll_hint = executor_.poll_hint();
  if (voting_.active_since() && poll_hint.mode == PollHint::kStreaming) {
    poll_hint.nap = std::min(poll_hint.nap, kNapInVote);
  }
  if (is_busy() || voting_.active_since()) poll_hint.merge({PollHint::kWaiting});
  if (!arrivals_.empty()) poll_hint.merge({PollHint::kWaiting, kNapOnDevice});
  if (voting_.called_since()) poll_hint.merge({PollHint::kIdle, kIdleAnswerDelay});
  poll_hint.merge(collector_.poll_hint());
  return poll_hint;
}

std::optional<TimePoint> Lane::waiting_since() const {
  const TimePoint never = TimePoint::max();
  TimePoint oldest = std::min(
      {negotiator_.waiting_since().value_or(never), voting_.active_since().value_or(never),
       executor_.waiting_since().value_or(never), collector_.waiting_since().value_or(never),
       join_ ? std::max(joined_at_, host_.last_news()) : never});
  for (const auto& operation : arrivals_.waiting())
    oldest = std::min(oldest, operation->submitted_at);
  return oldest == never ? std::nullopt : std::optional(oldest);
}

std::string Lane::describe_wait() const {
  std::vector<std::string> lines;
  if (join_) {
    const RankSet missing = RankSet::all(fabric_->placement.size()) - negotiator_.joined() -
                            RankSet::only(fabric_->placement.rank());
    lines.push_back("join waits for " + negotiator_.name_ranks(missing));
  }
  for (const auto& operation : executor_.operations()) {
    lines.push_back(quote_name(operation->name) + " is in transfer");
  }
  for (const auto& operation : arrivals_.waiting()) {
    lines.push_back(quote_name(operation->name) + " waits for its stream on this rank's GPU");
  }
  if (collector_.waiting_since()) lines.push_back(collector_.describe_wait());
  for (std::string& line : negotiator_.describe_waiting()) lines.push_back(std::move(line));
  if (lines.empty()) {
    return leaving_ ? "shutdown waits for the other ranks" : "negotiation waits for other ranks";
  }
  if (lines.size() > kMaxLinesInReport) {
    const std::size_t more = lines.size() - kMaxLinesInReport;
    lines.resize(kMaxLinesInReport);
    lines.push_back(fmt::format("and {} more", more));
  }
  return fmt::format("{}", fmt::join(lines, "; "));
}

// The executor keeps its slices, and through them the tensors that a transfer may still touch.
void Lane::fail(const std::exception_ptr& error) {
  failure_ = error;
  for (const auto& operation : norm_gate_.abandon()) end(*operation, error);
  for (const auto& operation : arrivals_.abandon()) end(*operation, error);
  for (const auto& operation : negotiator_.abandon()) end(*operation, error);
  for (const auto& operation : executor_.operations()) end(*operation, error);
  end_join(error);
  collector_.fail(error);
}

}  // namespace gradwire

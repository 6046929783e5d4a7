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

// Each rank gets every other's values, which is worth a second exchange only while they are few.
std::size_t riding_bytes(const ServiceHost& host, const Topology& placement) {
  constexpr int kMostRanks = 16;
  const int ranks = placement.size();
  if (ranks == 1 || ranks > kMostRanks || host.policy() == Policy::kFifo) return 0;
  const int bytes =
      placement.hosts() == 1 ? 512 / ranks : (16 << 10) * placement.hosts() / (ranks * (ranks - 1));
  return std::min(static_cast<std::size_t>(bytes),
                  host.pace_settings().slice_bytes.value_or(SIZE_MAX));
}

}  // namespace

Lane::Lane(ServiceHost& host, Channel channel, std::shared_ptr<gpu::Link> link,
           std::unique_ptr<Fabric> fabric, bool allreduce_by_library)
    : host_(host),
      channel_(channel),
      fabric_(std::move(fabric)),
      link_(std::move(link)),
      negotiator_(fabric_->job_ranks, fabric_->placement.rank(),
                  allreduce_by_library ? 0 : riding_bytes(host, fabric_->placement)),
      voting_(host, channel, fabric_->job_ranks, fabric_->placement.rank()),
      stragglers_(fabric_->job_ranks, fabric_->placement.rank()),
      executor_(
          host, *fabric_, *link_,
          [this](Operation& operation, std::exception_ptr error) {
            end(operation, std::move(error));
          },
          [this](Operation& operation) { on_queued(operation); }),
      residuals_(host.gpu()),
      collector_(host, channel, fabric_->job_ranks, fabric_->placement.rank(), residuals_),
      messages_(host, channel, *fabric_, *link_) {
  rules().allreduce_by_library = allreduce_by_library;
}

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

std::exception_ptr Lane::refusal() const {
  if (failure_ || !(leaving_ || join_)) return failure_;
  return std::make_exception_ptr(StateError(
      leaving_ ? "this rank has shut down, or removed the group, and can submit nothing more"
               : "this rank has called join, and can submit nothing until that returns"));
}

void Lane::submit(const std::shared_ptr<Message>& message) {
  host_.begin(message);
  if (auto error = refusal()) return host_.finish(*message, std::move(error));
  host_.rouse(channel_);
  messages_.submit(message);
  refuse_receives_if_alone();
}

void Lane::refuse_receives_if_alone() {
  const int left = drained_.count();
  if (left > 0 && left + 1 >= fabric_->placement.size()) messages_.refuse_open_receives();
}

void Lane::submit(const std::shared_ptr<Operation>& operation) {
  host_.begin(operation);
  host_.rouse(channel_);
  std::exception_ptr error = refusal();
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

// A join is held back until all that was submitted before it has been put forward.
bool Lane::negotiate_held_back() {
  Arrivals::Operations ready = arrivals_.take_ready(link_->uses_nccl());
  for (auto& operation : norm_gate_.take_ready()) ready.push_back(std::move(operation));
  for (const auto& operation : ready) negotiate(operation);
  if (!holds_back() && join_) negotiator_.join();
  return !ready.empty();
}

// So is a leave.
bool Lane::announce_leaving() {
  if (!leaving_ || has_announced_leaving_ || holds_back()) return false;
  negotiator_.leave();
  return has_announced_leaving_ = true;
}

bool Lane::has_just_drained() const {
  return has_announced_leaving_ && !has_announced_draining_ && messages_.finished();
}

void Lane::join(const std::shared_ptr<Completion>& completion) {
  host_.begin(completion);
  if (failure_) return host_.finish(*completion, failure_);
  host_.rouse(channel_);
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
  host_.rouse(channel_);
  collector_.leave();
  messages_.leave();
  leaving_ = true;
  announce_leaving();
}

bool Lane::finished() const { return everyone_left_ && executor_.idle(); }

void Lane::on_message(int source, ConstBytes body) {
  WireReader reader(body);
  const auto mark = reader.fixed<std::uint8_t>();
  if (mark == Voting::kMark) return voting_.on_message(reader.rest());
  if (mark == PointToPoint::kMark) return messages_.on_message(source, reader.rest());
  WireReader::require(mark == ResidualCollector::kMark);
  collector_.on_message(source, reader.rest());
}

bool Lane::is_busy() const {
  return negotiator_.is_waiting() || !executor_.idle() || join_ || leaving_;
}

bool Lane::wants_vote() const {
  if (voting_.active_since() || everyone_left_) return false;
  if (negotiator_.has_news() || has_just_drained() || executor_.wants_other_slices()) return true;
  if (const auto called = voting_.called_since()) {
    return is_busy() || host_.now() - *called >= kIdleAnswerDelay;
  }
  return leaving_ && host_.now() - last_vote_ >= kHeartbeat;
}

bool Lane::step() {
  bool progressed = holds_back() && negotiate_held_back();
  progressed |= messages_.step();
  progressed |= announce_leaving();
  // A peer that calls may only be a moment ahead. If this rank's last slice ends now, it can hold
  // its answer for its own next tensor, and save the vote.
  if (voting_.called_since() && executor_.is_on_last_slice()) progressed |= executor_.step();
  if (wants_vote()) {
    Ballot ballot = negotiator_.take_ballot();
    executor_.fill(ballot, voting_.steps());
    stragglers_.fill(ballot);
    if (has_just_drained()) {
      ballot.drained.insert(fabric_->placement.rank());
      has_announced_draining_ = true;
    }
    voting_.enter(std::move(ballot));
    vote_began_ = host_.now();
    progressed = true;
  }
  if (auto merged = voting_.advance()) {
    conclude_vote(*merged);
    progressed = true;
  }
  progressed |= !executor_.idle() && executor_.step(arrivals_.has_hurried_slices());
  progressed |= collector_.step();
  if (finished()) link_->close();
  return progressed;
}

void Lane::conclude_vote(Ballot& merged) {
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
  drained_ |= merged.drained;
  refuse_receives_if_alone();
  everyone_left_ = drained_.count() == fabric_->placement.size();
}

bool Lane::is_at_rest() const {
  return poll_hint().mode == PollHint::kIdle && !voting_.called_since() && !holds_back() &&
         !negotiator_.has_news();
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
  poll_hint.merge(messages_.poll_hint());
  return poll_hint;
}

std::optional<TimePoint> Lane::waiting_since() const {
  const TimePoint never = TimePoint::max();
  TimePoint oldest = std::min(
      {negotiator_.waiting_since().value_or(never), voting_.active_since().value_or(never),
       executor_.waiting_since().value_or(never), collector_.waiting_since().value_or(never),
       messages_.waiting_since().value_or(never),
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
  if (messages_.waiting_since()) lines.push_back(messages_.describe_wait());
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
  names_.make_void();
  for (const auto& operation : norm_gate_.waiting()) end(*operation, error);
  for (const auto& operation : arrivals_.waiting()) end(*operation, error);
  for (const auto& operation : negotiator_.waiting()) end(*operation, error);
  for (const auto& operation : executor_.operations()) end(*operation, error);
  end_join(error);
  collector_.fail(error);
  messages_.fail(error);
}

}  // namespace gradwire

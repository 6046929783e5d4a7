#include "runtime/lane/executor.hpp"

#include <algorithm>
#include <utility>

#include "collectives/device/link.hpp"
#include "runtime/timeline/timeline.hpp"

namespace gradwire {
namespace {

JobShape shape_of(const Topology& placement, Duration latency) {
  return {placement.size(), placement.hosts(), static_cast<int>(placement.neighbours().size()),
          latency};
}

}  // namespace

Executor::Executor(ServiceHost& host, Fabric& fabric, WorkPlace& place, OnEnd on_end)
    : host_(host),
      fabric_(fabric),
      place_(place),
      on_end_(std::move(on_end)),
      schedule_(host.policy()),
      pacer_(shape_of(fabric.placement, host.shape().latency), host.pace_settings()),
      nccl_pacer_(shape_of(fabric.placement, host.shape().latency), host.pace_settings()) {}

void Executor::fill(Ballot& ballot, int steps) {
  // A ballot queues behind the slices in flight at each hop. This much slack keeps the link busy
  // meanwhile; more would only put slices ahead of whatever the vote brings. Beyond two hops it is
  // quicker to let the queues drain, after which a hop takes only its latency.
  const std::size_t window_slices = divide_up(pacer_.window_bytes(), pacer_.slice_bytes());
  ballot.position =
      schedule_.promise(divide_up(window_slices * static_cast<std::size_t>(std::min(steps, 2)), 3));
  ballot.slice_bytes = pacer_.slice_bytes();
  pacer_.on_announce(host_.now());
  if (place_.link.uses_nccl()) ballot.nccl_slice_bytes = nccl_pacer_.slice_bytes();
}

void Executor::admit(const Ballot& merged, std::vector<AgreedOperation>&& operations) {
  if (idle()) last_progress_ = host_.now();
  std::optional<SliceLimits> nccl_limits;
  if (merged.nccl_slice_bytes > 0) nccl_limits = pacer_.limits(merged.nccl_slice_bytes);
  std::vector<QueuedOperation> batch;
  batch.reserve(operations.size());
  for (AgreedOperation& agreed : operations) {
    const OperationId id = jobs_++;
    const auto placed = works_.try_emplace(id, std::move(agreed), place_, nccl_limits);
    batch.push_back(placed.first->second.queued(id));
  }
  schedule_.admit(merged.position, std::move(batch), pacer_.limits(merged.slice_bytes));
}

bool Executor::has_room(bool is_hurried) const {
  if (in_flight_.size() >= kMaxSlicesInFlight) return false;
  if (!nccl_pacer_.has_room(nccl_slices_in_flight_, nccl_bytes_in_flight_, is_hurried))
    return false;
  // The margin lets a small, urgent slice into a window that large ones have filled.
  const std::size_t next = std::min(schedule_.next_bytes(), pacer_.slice_bytes());
  const std::size_t margin = next < pacer_.slice_bytes() / 4 ? pacer_.slice_bytes() : 0;
  return in_flight_.empty() || bytes_in_flight_ + next <= pacer_.window_bytes() + margin;
}

void Executor::enter_window(const Slice& slice) {
  const Work& work = works_.at(slice.segments.front().operation);
  if (work.is_on_device()) ++device_slices_in_flight_;
  if (work.is_cut_for_nccl()) {
    ++nccl_slices_in_flight_;
    nccl_bytes_in_flight_ += slice.bytes;
    return;
  }
  bytes_in_flight_ += work.is_on_device() ? slice.bytes / 2 : slice.bytes;
  pacer_.on_start(host_.now());
}

void Executor::leave_window(const InFlight& ended, std::size_t link_bytes) {
  const Slice& slice = ended.slice;
  const Work& work = works_.at(slice.segments.front().operation);
  if (work.is_on_device()) --device_slices_in_flight_;
  if (work.is_cut_for_nccl()) {
    --nccl_slices_in_flight_;
    nccl_bytes_in_flight_ -= slice.bytes;
    // The time of a slice that waited for its tensor to be computed says nothing of the link.
    const auto& last = works_.at(slice.segments.back().operation).operation();
    const bool waited = last && last->readiness;
    return nccl_pacer_.on_finish(ended.issued_at, host_.now(), waited ? 0 : slice.bytes);
  }
  bytes_in_flight_ -= work.is_on_device() ? slice.bytes / 2 : slice.bytes;
  pacer_.on_finish(host_.now(), link_bytes);
}

bool Executor::step(bool is_hurried) {
  if (device_slices_in_flight_ > 0) place_.link.check();
  bool progressed = false;
  for (std::unique_ptr<InFlight>& place : in_flight_) {
    if (!place || !place->exchange.advance()) continue;
    progressed = true;
    if (place->exchange.done()) retire(place);
  }
  // Bounded, because slices that need no peer end at once and would never fill the window.
  for (std::size_t issued = 0;; ++issued) {
    while (!in_flight_.empty() && !in_flight_.front()) in_flight_.pop_front();
    if (issued == kMaxSlicesInFlight || !schedule_.ready() || !has_room(is_hurried)) break;
    issue();
    progressed = true;
  }
  if (progressed) last_progress_ = host_.now();
  return progressed;
}

void Executor::issue() {
  const std::uint64_t position = schedule_.position();
  InFlight& next =
      *in_flight_.emplace_back(std::make_unique<InFlight>(fabric_, position, schedule_.pop()));
  enter_window(next.slice);
  const Timeline* timeline = host_.timeline();
  next.encoded_at = next.issued_at = timeline != nullptr ? timeline->now() : host_.now();
  next.range.enter("slice", {});
  segments_.clear();
  for (const Segment& segment : next.slice.segments) {
    segments_.push_back({&works_.at(segment.operation), segment.offset, segment.units});
  }
  if (on_issue_) on_issue_(segments_);
  ProfilerRange encoding;
  const std::shared_ptr<Operation>& first = segments_.front().work->operation();
  if (first && first->descriptor.compression.enabled()) encoding.enter("encoding", {});
  next.exchange.start(Work::task(next.exchange, segments_, next.slice.bytes));
  encoding.end();
  // A task encodes all of this rank's values before it first waits.
  if (timeline != nullptr && next.exchange.traffic().bytes_before_compression > 0) {
    next.encoded_at = timeline->now();
  }
  for (const auto& [work, offset, units] : segments_) {
    if (offset > 0 || !work->operation()) continue;
    work->operation()->issued_at = next.issued_at;
    work->operation()->encoded_at = next.encoded_at;
    work->operation()->stage.enter("in transfer", work->operation()->name);
  }
  if (next.exchange.done()) retire(in_flight_.back());
}

void Executor::trace(Timeline& timeline, InFlight& ended) const {
  const Traffic& traffic = ended.exchange.traffic();
  const std::vector<Segment>& segments = ended.slice.segments;
  const auto& first = works_.at(segments.front().operation).operation();
  std::string detail = std::to_string(traffic.sent_bytes) + " bytes sent";
  if (first) detail += " of " + quote_name(first->name);
  if (segments.size() > 1) detail += " and " + std::to_string(segments.size() - 1) + " more";
  if (traffic.bytes_before_compression == 0)
    return timeline.record("slice", detail, ended.issued_at);
  timeline.record("slice", detail, ended.issued_at,
                  {{"encoding", ended.issued_at}, {"in transfer", ended.encoded_at}});
}

void Executor::retire(std::unique_ptr<InFlight>& place) {
  const std::unique_ptr<InFlight> ended = std::move(place);
  const Traffic& traffic = ended->exchange.traffic();
  leave_window(*ended, std::max(traffic.link_sent_bytes, traffic.link_received_bytes));

  if (Timeline* timeline = host_.timeline()) trace(*timeline, *ended);

  Stats& stats = host_.stats();
  ++stats.slices;
  stats.bytes_sent += traffic.sent_bytes;
  stats.bytes_sent_between_hosts += traffic.link_sent_bytes;
  stats.bytes_before_compression += traffic.bytes_before_compression;
  stats.bytes_after_compression += traffic.bytes_after_compression;

  for (const Segment& segment : ended->slice.segments) {
    const auto found = works_.find(segment.operation);
    Work& work = found->second;
    if (!work.complete(segment.units)) continue;
    if (work.operation()) on_end_(*work.operation(), work.deliver());
    works_.erase(found);
  }
}

PollHint Executor::poll_hint() const {
  if (idle()) return {};
  if (device_slices_in_flight_ > 0) return {PollHint::kWaiting, kNapOnDevice};
  // A tensor that has the link to itself needs only that the link stay full, not prompt handling.
  // With more than two ranks a slice takes two hops, and long naps at both would let it run dry.
  const bool alone = works_.size() == 1 && schedule_.ready() && fabric_.placement.size() <= 2;
  const Duration nap = pacer_.nap(bytes_in_flight_) * (alone ? 3 : 1);
  if (nap > Duration{}) return {PollHint::kStreaming, nap};
  return {PollHint::kWaiting};
}

std::optional<TimePoint> Executor::waiting_since() const {
  return idle() ? std::nullopt : std::optional(last_progress_);
}

std::vector<std::shared_ptr<Operation>> Executor::operations() const {
  std::vector<std::shared_ptr<Operation>> all;
  for (const auto& [id, work] : works_) {
    if (work.operation()) all.push_back(work.operation());
  }
  std::sort(all.begin(), all.end(),
            [](const auto& a, const auto& b) { return a->order < b->order; });
  return all;
}

}  // namespace gradwire

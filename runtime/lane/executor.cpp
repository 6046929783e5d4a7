#include "runtime/lane/executor.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "collectives/device/link.hpp"
#include "runtime/out_of_memory.hpp"
#include "runtime/timeline/timeline.hpp"

namespace gradwire {
namespace {

// Slices that need no peer end at once, and would never fill the window.
constexpr std::size_t kMostSlicesInStep = 64;

JobShape shape_of(const Topology& placement, Duration latency) {
  return {placement.size(), placement.hosts(), static_cast<int>(placement.neighbours().size()),
          latency};
}

/// A staged slice counts half, because it spends about half its life on the GPU and the bus.
std::size_t bytes_in_window(const Slice& slice, bool on_device) {
  return on_device ? slice.bytes / 2 : slice.bytes;
}

/// Names the operation if `work` runs out of memory.
template <class Work>
auto on_behalf_of(const RunningOperation& running, Work work) {
  try {
    return work();
  } catch (const std::bad_alloc& failure) {
    throw out_of_memory(failure, fmt::format("{} ({})", quote_name(running.agreed.name),
                                             to_string(running.agreed.descriptor())));
  }
}

}  // namespace

Executor::Executor(ServiceHost& host, Fabric& fabric, gpu::Link& link, OnEnd on_end,
                   std::function<void(Operation&)> on_queued)
    : host_(host),
      fabric_(fabric),
      link_(link),
      on_end_(std::move(on_end)),
      host_runner_(make_host_runner(fabric.placement.rank())),
      device_runner_(make_device_runner(host.gpu(), link, *host_runner_, std::move(on_queued))),
      schedule_(host.policy()),
      flow_(host.window(), shape_of(fabric.placement, host.shape().latency), host.pace_settings()),
      nccl_pacer_(shape_of(fabric.placement, host.shape().latency), host.pace_settings()) {}

void Executor::follow_delays() {
  if (std::exchange(delays_version_, host_.delays_version()) == delays_version_) return;
  Duration longest{};
  for (const int peer : fabric_.job_ranks) longest = std::max(longest, host_.delay_to(peer));
  flow_.set_delay(longest);
}

void Executor::fill(Ballot& ballot, int steps) {
  // A ballot queues behind the slices in flight at each hop. This much slack keeps the link busy
  // meanwhile; more would only put slices ahead of whatever the vote brings. Beyond two hops it is
  // quicker to let the queues drain, after which a hop takes only its delay.
  announced_slice_bytes_ = ballot.slice_bytes = flow_.slice_bytes();
  const std::size_t queued_slices = divide_up(flow_.queued_bytes(), ballot.slice_bytes);
  // The half of a norm passes a link's queue once, not twice, so two windows go by in those hops.
  const bool in_halves = !idle() && slice_.stage != Stage::kNone && steps > 1;
  const std::size_t thirds = in_halves ? 6 : static_cast<std::size_t>(std::min(steps, 2));
  const std::size_t on_the_way = flow_.bytes_in_a_delay() * static_cast<std::size_t>(steps);
  ballot.position =
      schedule_.promise(divide_up(queued_slices * thirds, 3) + on_the_way / ballot.slice_bytes);
  if (fabric_.placement.hosts() > 1) host_.window().pacer().on_announce(host_.now());
  if (link_.uses_nccl()) ballot.nccl_slice_bytes = nccl_pacer_.slice_bytes();
}

bool Executor::wants_other_slices() const {
  if (schedule_.empty() || nccl_slices_in_flight_ > 0) return false;
  const std::size_t wanted = flow_.slice_bytes();
  return 2 * std::max(wanted, announced_slice_bytes_) >=
         3 * std::min(wanted, announced_slice_bytes_);
}

void Executor::admit(const Ballot& merged, std::vector<AgreedOperation>&& operations) {
  if (idle()) last_progress_ = host_.now();
  const PaceSettings pace = host_.pace_settings();
  PlanContext context{fabric_.placement, rules_, merged.slice_bytes, std::nullopt};
  if (merged.nccl_slice_bytes > 0) context.nccl_limits = pace.limits(merged.nccl_slice_bytes);
  std::vector<QueuedOperation> batch;
  batch.reserve(operations.size());
  for (AgreedOperation& agreed : operations) {
    const OperationId id = next_id_++;
    RunningOperation& running =
        running_.emplace(id, RunningOperation{std::move(agreed)}).first->second;
    on_behalf_of(running, [&] { start(id, context, batch); });
    if (!running.agreed.inputs.empty()) finish_at_once(id);
  }
  schedule_.admit(merged.position, std::move(batch), pace.limits(merged.slice_bytes));
}

void Executor::finish_at_once(OperationId id) {
  RunningOperation& running = running_.at(id);
  Collective whole = running.plan->collective;
  running.plan->add_to(whole, running.tensors, {0, running.plan->queued.units});
  std::vector<ConstBytes> inputs;
  inputs.reserve(running.agreed.inputs.size());
  for (const auto& [rank, input] : running.agreed.inputs) inputs.emplace_back(input);
  finish_from_inputs(fabric_, whole, std::move(inputs));
  running.runner->deliver(running);
  on_end_(*running.submitted(), running.error);
  running_.erase(id);
}

void Executor::start(OperationId id, const PlanContext& context,
                     std::vector<QueuedOperation>& batch) {
  RunningOperation& running = running_.at(id);
  running.plan = Plan::make(running.agreed, context);
  const Descriptor& descriptor = running.agreed.descriptor();
  const Plan& plan = *running.plan;
  QueuedOperation queued = plan.queued;
  queued.id = id;
  bool on_device = descriptor.device != DeviceKind::kHost;

  if (descriptor.in_norm) {
    // A rank that has joined has no use for a norm, and owes the others only its own shards.
    running.squares = std::make_shared<Squares>(
        Squares{.are_sharded = plan.in_halves,
                .are_on_gpu = on_device,
                .priority = queued.priority,
                .is_final = running.submitted() == nullptr && !plan.in_halves});
    norms_.put(running.agreed.name, running.squares);
  }
  running.members = norms_.members_of(descriptor);
  for (const auto& member : running.members) {
    queued.priority = std::max(queued.priority, member->priority);
    on_device |= member->are_on_gpu;
  }
  (on_device ? device_runner_ : host_runner_)->open(running);
  if (!running.agreed.inputs.empty()) return;

  running.units_left = std::max<std::size_t>(queued.units, 1) * (plan.in_halves ? 2 : 1);
  batch.push_back(queued);
  if (plan.in_halves) batch.emplace_back(queued).stage = Stage::kResults;
}

bool Executor::has_room(bool is_hurried) const {
  if (in_flight_.size() >= fabric_.max_slices) return false;
  if (!nccl_pacer_.has_room(nccl_slices_in_flight_, nccl_bytes_in_flight_, is_hurried))
    return false;
  if (in_flight_.size() == nccl_slices_in_flight_) return true;
  // The margin lets a small, urgent slice into a window that large ones have filled.
  const std::size_t usual = flow_.slice_bytes();
  const std::size_t next = std::min(schedule_.next_bytes(), usual);
  const std::size_t margin = next < usual / 4 ? usual : 0;
  const double share = static_cast<double>(flow_.window_bytes()) * flow_.share(priority_);
  return flow_.bytes_in_flight() + next <= static_cast<std::size_t>(share) + margin;
}

void Executor::enter_window(const Slice& slice) {
  const RunningOperation& running = running_.at(slice.segments.front().operation);
  if (is_on_device(running)) ++device_slices_in_flight_;
  if (running.plan->is_cut_for_nccl) {
    ++nccl_slices_in_flight_;
    nccl_bytes_in_flight_ += slice.bytes;
    return;
  }
  flow_.on_start(host_.now(), bytes_in_window(slice, is_on_device(running)));
}

void Executor::leave_window(InFlight& ended) {
  const Slice& slice = ended.slice;
  const RunningOperation& running = *ended.first;
  // The time of a slice that waited for its tensor to be computed says nothing of the link.
  const Operation* const last = running_.at(slice.segments.back().operation).submitted();
  const bool waited = last != nullptr && last->readiness;
  const TimePoint now = host_.now();
  const TimePoint since = std::max(ended.issued_at, std::exchange(counted_until_, now));
  if (!waited && since < now) host_.stats().seconds_in_transfer += to_seconds(now - since);
  if (is_on_device(running)) --device_slices_in_flight_;
  if (running.plan->is_cut_for_nccl) {
    --nccl_slices_in_flight_;
    nccl_bytes_in_flight_ -= slice.bytes;
    return nccl_pacer_.on_finish(ended.issued_at, host_.now(), waited ? 0 : slice.bytes);
  }
  const Traffic& traffic = ended.exchange.traffic();
  const std::size_t link_bytes = std::max(traffic.link_sent_bytes, traffic.link_received_bytes);
  flow_.on_finish(now, {bytes_in_window(slice, is_on_device(running)), link_bytes,
                        traffic.hops * (is_on_device(running) ? 2 : 1),
                        traffic.largest_link_message_bytes > kMostEagerBytes, ended.issued_at});
}

bool Executor::step(bool is_hurried) {
  if (device_slices_in_flight_ > 0) link_.check();
  bool progressed = false;
  for (std::unique_ptr<InFlight>& place : in_flight_) {
    if (!place || !on_behalf_of(*place->first, [&] { return place->exchange.advance(); })) continue;
    progressed = true;
    if (place->exchange.done()) retire(place);
  }
  follow_delays();
  for (std::size_t issued = 0;; ++issued) {
    while (!in_flight_.empty() && !in_flight_.front()) in_flight_.pop_front();
    if (issued == kMostSlicesInStep || !schedule_.ready()) break;
    priority_ = schedule_.top_priority();
    if (!has_room(is_hurried)) break;
    issue();
    progressed = true;
  }
  flow_.demand(priority_, /*is_backlogged=*/schedule_.ready() && nccl_slices_in_flight_ == 0);
  if (progressed) last_progress_ = host_.now();
  return progressed;
}

void Executor::issue() {
  const std::uint64_t position = schedule_.position();
  InFlight& next =
      *in_flight_.emplace_back(std::make_unique<InFlight>(fabric_, position, schedule_.pop()));
  next.first = &running_.at(next.slice.segments.front().operation);
  enter_window(next.slice);
  const Timeline* timeline = host_.timeline();
  next.encoded_at = next.issued_at = timeline != nullptr ? timeline->now() : host_.now();
  next.range.enter("slice", {});
  slice_.segments.clear();
  for (const Segment& segment : next.slice.segments) {
    slice_.segments.push_back({&running_.at(segment.operation), {segment.offset, segment.units}});
  }
  slice_.bytes = next.slice.bytes;
  slice_.stage = next.slice.stage;
  if (on_issue_) on_issue_(slice_);
  ProfilerRange encoding;
  if (slice_.plan().codec && slice_.first().submitted() != nullptr) encoding.enter("encoding", {});
  on_behalf_of(*next.first,
               [&] { next.exchange.start(next.first->runner->run(next.exchange, slice_)); });
  encoding.end();
  // A task encodes all of this rank's values before it first waits.
  if (timeline != nullptr && next.exchange.traffic().bytes_before_compression > 0) {
    next.encoded_at = timeline->now();
  }
  for (const auto& [running, units] : slice_.segments) {
    Operation* const submitted = running->submitted();
    if (units.offset > 0 || slice_.stage == Stage::kResults || submitted == nullptr) continue;
    submitted->issued_at = next.issued_at;
    submitted->encoded_at = next.encoded_at;
    submitted->stage.enter("in transfer", submitted->name);
  }
  if (next.exchange.done()) retire(in_flight_.back());
}

void Executor::trace(Timeline& timeline, InFlight& ended) const {
  const Traffic& traffic = ended.exchange.traffic();
  const std::vector<Segment>& segments = ended.slice.segments;
  const Operation* const first = running_.at(segments.front().operation).submitted();
  std::string detail = std::to_string(traffic.sent_bytes) + " bytes sent";
  if (first != nullptr) detail += " of " + quote_name(first->name);
  if (segments.size() > 1) detail += " and " + std::to_string(segments.size() - 1) + " more";
  if (traffic.bytes_before_compression == 0)
    return timeline.record("slice", detail, ended.issued_at);
  timeline.record("slice", detail, ended.issued_at,
                  {{"encoding", ended.issued_at}, {"in transfer", ended.encoded_at}});
}

void Executor::retire(std::unique_ptr<InFlight>& place) {
  const std::unique_ptr<InFlight> ended = std::move(place);
  const Traffic& traffic = ended->exchange.traffic();
  leave_window(*ended);

  if (Timeline* timeline = host_.timeline()) trace(*timeline, *ended);

  Stats& stats = host_.stats();
  ++stats.slices;
  stats.bytes_sent += traffic.sent_bytes;
  stats.bytes_sent_between_hosts += traffic.link_sent_bytes;
  stats.bytes_before_compression += traffic.bytes_before_compression;
  stats.bytes_after_compression += traffic.bytes_after_compression;
  stats.seconds_in_codecs += to_seconds(traffic.in_codecs);

  for (const Segment& segment : ended->slice.segments) {
    const auto found = running_.find(segment.operation);
    RunningOperation& running = found->second;
    running.runner->on_done({&running, {segment.offset, segment.units}}, ended->slice.stage);
    running.units_left -= std::max<std::size_t>(segment.units, 1);
    if (running.units_left > 0) continue;
    if (running.submitted() != nullptr) {
      running.runner->deliver(running);
      on_end_(*running.submitted(), running.error);
    }
    running_.erase(found);
  }
}

PollHint Executor::poll_hint() const {
  if (idle()) return {};
  if (device_slices_in_flight_ > 0) return {PollHint::kWaiting, kNapOnDevice};
  // A tensor that has the link to itself needs only that the link stay full, not prompt handling.
  // With more than two ranks a slice takes two hops, and long naps at both would let it run dry.
  const bool alone = running_.size() == 1 && schedule_.ready() && fabric_.placement.size() <= 2;
  const Duration nap = flow_.nap(flow_.bytes_in_flight()) * (alone ? 3 : 1);
  if (nap > Duration{}) return {PollHint::kStreaming, nap};
  return {PollHint::kWaiting};
}

std::optional<TimePoint> Executor::waiting_since() const {
  return idle() ? std::nullopt : std::optional(last_progress_);
}

std::vector<std::shared_ptr<Operation>> Executor::operations() const {
  std::vector<std::shared_ptr<Operation>> all;
  for (const auto& [id, running] : running_) {
    if (running.submitted() != nullptr) all.push_back(running.agreed.operation);
  }
  std::sort(all.begin(), all.end(),
            [](const auto& a, const auto& b) { return a->order < b->order; });
  return all;
}

}  // namespace gradwire

#include "runtime/store/service/worker/worker.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "collectives/device/residual.hpp"
#include "common/mix.hpp"
#include "runtime/store/service/worker/device_leg.hpp"
#include "runtime/timeline/timeline.hpp"

namespace gradwire::store {
namespace {

/// About what a shard spends on queueing a fragment, beside its payload.
constexpr std::size_t kQueuedFragmentBytes = 320;

std::exception_ptr error_for(const KeyInfo& key, Verb verb, Failure failure, StoreMode mode) {
  if (failure.cause == Failure::kWorkerLost) {
    return std::make_exception_ptr(PeerError(fmt::format(
        "the store's key {} needs a push from rank {}, which has left without closing the store: a "
        "worker that runs out of data must call close or join",
        to_string(key.key), failure.rank)));
  }
  if (failure.cause == Failure::kRoundTooLarge) {
    return std::make_exception_ptr(InvalidArgument(fmt::format(
        "a round of the table {} was dropped, because its {} ids are more than {} allows: raise "
        "that with set_row_limits, or push fewer at a time",
        to_string(key.key), failure.rows,
        mode == StoreMode::kSync ? "max_rows"
                                 : fmt::format("rank {}'s share of max_rows", failure.rank))));
  }
  if (failure.cause == Failure::kOutOfMemory) {
    return std::make_exception_ptr(OutOfMemory(fmt::format(
        "rank {} has no memory for more than its {} rows of the table {}. They are kept and "
        "trained, but new ids got none: save, and go on with more ranks or with max_rows",
        failure.rank, failure.rows, to_string(key.key))));
  }
  if (verb == Verb::kPreview) {
    return std::make_exception_ptr(MismatchError(fmt::format(
        "rank {} has pushed the whole sum of the store's key {}, which this rank reads again: in a "
        "step that edits the averaged gradients, all ranks must read them after the same passes",
        failure.rank, to_string(key.key))));
  }
  return std::make_exception_ptr(MismatchError(fmt::format(
      "a round of the store's key {} was dropped, because {} pushed it in a call on other keys: "
      "under clip_norm, every worker must push the same keys in one call",
      to_string(key.key),
      failure.rank < 0 ? std::string("some rank") : fmt::format("rank {}", failure.rank))));
}

}  // namespace

void Worker::truncate(std::size_t id) {
  while (keys_.size() > id) keys_.pop_back();
}

std::optional<TensorView>& Worker::residual(std::size_t key) {
  std::optional<TensorView>& residual = keys_[key].residual;
  if (residual) residual = gpu::on_host(*residual, host_.gpu());
  return residual;
}

void Worker::submit(std::vector<Transfer> transfers) {
  const PushCall call = identify_call(transfers);
  for (Transfer& transfer : transfers) {
    const Ticket ticket = next_ticket_++;
    Live& live = live_.emplace_hint(live_.end(), ticket, Live{std::move(transfer)})->second;
    KeyState& key = keys_[live.key];
    live.ticket = ticket;
    live.epoch = worker_state_.epoch;
    live.round = key.pushes += pushes(live.verb) ? 1 : 0;
    if (live.is_clipped) live.call = call;
    if (host_.shape().hosts == 1) {
      // These cost nothing to send, and a round can then start as a neighbour's push arrives.
      std::ranges::stable_partition(live.plan.fragments,
                                    [&](const Fragment& each) { return is_in_place(live, each); });
    }
    live.submitted = host_.now();
    live.unsent = live.plan.fragments.size();
    live.unapplied =
        writes(live.verb) && live.verb != Verb::kStage ? key.info->layout.piece_count() : 0;
    live.unanswered = reads(live.verb) ? live.unsent : 0;
    ++unfinished_;
    ++host_.stats().operations;
    if (live.unsent == 0) {
      on_progress(live);
      continue;
    }
    unsent_.insert(unsent_.end(), ticket);
    key.unsent.push_back(&live);
    start_next(key);
  }
}

void Worker::join() {
  if (has_left()) return;
  ++worker_state_.epoch;
  for (KeyState& key : keys_) key.pushes = 0;
  announcements_.emplace_back(next_ticket_, worker_state_);
}

void Worker::leave(WorkerState::State state) {
  if (has_left()) return;
  worker_state_.state = state;
  announcements_.emplace_back(next_ticket_, worker_state_);
}

std::vector<std::uint64_t> Worker::push_counts() const {
  std::vector<std::uint64_t> counts;
  counts.reserve(keys_.size());
  for (const KeyState& key : keys_) counts.push_back(key.pushes);
  return counts;
}

void Worker::settle(std::optional<std::vector<std::uint64_t>> counts,
                    std::shared_ptr<Completion> completion) {
  settling_ = {std::move(counts), std::move(completion)};
}

std::exception_ptr Worker::take_unreported_error() {
  std::exception_ptr error;
  for (KeyState& key : keys_) {
    if (auto found = std::exchange(key.error, nullptr); !error) error = std::move(found);
  }
  return error;
}

void Worker::on_applied(Ticket ticket) {
  Live& live = find(ticket);
  WireReader::require(live.unapplied > 0);
  if (--live.unapplied == 0 && pushes(live.verb)) {
    --keys_[live.key].pushes_ahead;
    bytes_ahead_ -= live.charge;
    for (const std::size_t key : std::exchange(held_back_, {})) start_next(keys_[key]);
  }
  on_progress(live);
}

void Worker::on_failed(WireReader& reader) {
  Live& live = find(reader.number());
  const Failure failure = Failure::read(reader);
  if (live.error) return;
  KeyState& key = keys_[live.key];
  live.error = error_for(*key.info, live.verb, failure, mode_);
  if (live.verb == Verb::kPush && !key.error) {
    key.error = live.error;
    key.error_ticket = live.ticket;
  }
}

bool Worker::step_device_legs() {
  const std::size_t before = coming_down_.size() + going_up_.size();
  for (const std::size_t key : std::exchange(coming_down_, {})) start_next(keys_[key]);
  for (const Ticket ticket : std::set(going_up_)) {
    Live& live = find(ticket);
    if (!live.device->carry_up(live)) continue;
    going_up_.erase(ticket);
    on_progress(live);
  }
  return coming_down_.size() + going_up_.size() < before;
}

bool Worker::step() {
  const bool moved = waits_for_gpu() && step_device_legs();
  while (!announcements_.empty() &&
         (unsent_.empty() || *unsent_.begin() >= announcements_.front().first)) {
    announce(announcements_.front().second);
    announcements_.pop_front();
  }
  if (has_left() && !worker_state_.drained && live_.empty()) {
    worker_state_.drained = true;
    announce(worker_state_);
  }
  const auto holds_up = [&](const auto& entry) { return holds_up_settling(entry.second); };
  if (!settling_ || std::any_of(live_.begin(), live_.end(), holds_up)) return moved;
  const Settling ended = *std::exchange(settling_, std::nullopt);
  host_.finish(*ended.completion, ended.counts ? nullptr : take_unreported_error());
  return true;
}

void Worker::fail(const std::exception_ptr& error) {
  for (auto& [ticket, live] : live_) {
    if (!live.completion) continue;
    trace(live);
    host_.finish(*live.completion, error);
  }
  if (settling_) host_.finish(*settling_->completion, error);
  settling_.reset();
  live_.clear();
}

std::vector<Worker::Wait> Worker::waits() const {
  std::vector<Wait> found;
  std::set<std::size_t> seen;
  // Queueing behind an older access that is moving is no stall. A newer one excuses nothing, or a
  // busy key would hide a stuck one for ever.
  TimePoint since = TimePoint::min();
  for (const auto& [ticket, live] : live_) {
    since = std::max({since, live.submitted, live.last_progress});
    const bool awaited = live.completion || (settling_ && holds_up_settling(live));
    if (!awaited || !seen.insert(live.key).second) continue;
    found.push_back({since, live.verb, keys_[live.key].info.get()});
  }
  return found;
}

/// With the rounds in the hash, two calls that meet on one key are alike on all or differ on all.
PushCall Worker::identify_call(const std::vector<Transfer>& transfers) const {
  PushCall call;
  std::map<std::size_t, std::uint64_t> rounds;
  for (const Transfer& transfer : transfers) {
    if (!transfer.is_clipped) continue;
    rounds[transfer.key] = keys_[transfer.key].pushes;
    call.pieces += keys_[transfer.key].info->layout.piece_count();
  }
  call.id = mix_bits(worker_state_.epoch + 1);
  for (const auto& [key, round] : rounds) call.id = mix_bits(mix_bits(call.id + key) + round);
  call.id = std::max<std::uint64_t>(call.id, 1);
  return call;
}

void Worker::start_next(KeyState& key) {
  if (key.sending || key.unsent.empty()) return;
  Live& live = *key.unsent.front();
  if (live.device && !live.device->bring_down(live, key.residual)) {
    coming_down_.insert(live.key);
    return;
  }
  // A shard gives an overwrite to the next update that it runs, which must not be an earlier one.
  if (live.verb == Verb::kOverwrite && key.pushes_ahead > 0) {
    held_back_.insert(live.key);
    return;
  }
  if (pushes(live.verb)) {
    // A bound on bytes alone would deadlock workers that push their keys in different orders.
    if (key.pushes_ahead >= kFreePushesAhead) {
      const std::size_t bytes = live.kind == PushKind::kStaged
                                    ? element_count(key.info->shape) * size_of(key.info->dtype)
                                    : live.input.bytes();
      const std::size_t charge = bytes + live.unsent * kQueuedFragmentBytes;
      if (bytes_ahead_ + charge > kRunAheadBytes) {
        held_back_.insert(live.key);
        return;
      }
      live.charge = charge;
      bytes_ahead_ += charge;
    }
    ++key.pushes_ahead;
  }
  key.sending = true;
  outbox_.enqueue(live.priority, live.unsent,
                  [this, &live](std::size_t index) { send_fragment(live, index); });
}

void Worker::send_fragment(Live& live, std::size_t index) {
  if (index == 0) live.encoded = live.started = host_.now();
  write_fragment(live, index);
  if (--live.unsent == 0) {
    KeyState& key = keys_[live.key];
    live.sent = host_.now();
    live.encoder.reset();
    if (live.verb != Verb::kPushPull) live.input = {};  // this rank's shard may read it in place
    unsent_.erase(live.ticket);
    key.unsent.pop_front();
    key.sending = false;
    start_next(key);
  }
  on_progress(live);
}

void Worker::on_progress(Live& live) {
  live.last_progress = host_.now();
  if (live.unsent > 0 || live.unanswered > 0 || live.lent > 0 || going_up_.contains(live.ticket))
    return;
  if (live.device && reads(live.verb) && live.unapplied == 0 && !has_failed(live) &&
      !live.device->carry_up(live)) {
    going_up_.insert(live.ticket);
    return;
  }
  if (live.completion && (live.verb == Verb::kPush || live.unapplied == 0)) finish(live);
  if (live.unapplied > 0) return;
  const auto next = live_.erase(live_.find(live.ticket));
  if (next != live_.end()) next->second.last_progress = host_.now();
}

void Worker::trace(const Live& live) const {
  Timeline* timeline = host_.timeline();
  if (timeline == nullptr) return;
  std::string detail = fmt::format("{}{}", live.plan.sparse ? "row-sparse " : "", noun(live.verb));
  const bool encodes = live.compression.enabled();
  if (encodes) detail += fmt::format(", encoded in {:.3f} ms", to_seconds(live.encoding) * 1e3);
  timeline->record("store " + to_string(keys_[live.key].info->key), detail, live.submitted,
                   {{"queued", live.submitted},
                    {"encoding", encodes ? live.started : Timeline::kNever},
                    {"in transfer", live.encoded},
                    {"waiting for shards", reads(live.verb) ? live.sent : Timeline::kNever}});
}

bool Worker::has_failed(const Live& live) const {
  const KeyState& key = keys_[live.key];
  return live.error || (key.error && key.error_ticket < live.ticket);
}

void Worker::finish(Live& live) {
  trace(live);
  KeyState& key = keys_[live.key];
  std::exception_ptr error;
  if (reads(live.verb)) {
    // A read that has been handed to a stream can no longer raise, so the next one must.
    const bool reports = key.error && key.error_ticket < live.ticket && !live.completion->hold_up;
    error = reports ? std::exchange(key.error, nullptr) : live.error;
    const TensorView& result = live.completion->result;
    const bool on_host = result.device.kind == DeviceKind::kHost;
    if (!error && on_host && result.data != live.output.data) copy(live.output, result);
  }
  live.plan = {};
  live.device.reset();
  --unfinished_;
  if (live.verb != Verb::kAssign) ++ended_;
  host_.finish(*std::exchange(live.completion, nullptr), error);
}

void Worker::announce(const WorkerState& worker_state) {
  for (int rank = 0; rank < host_.shape().ranks; ++rank) {
    worker_state.write(outbox_.notice(rank, Record::kWorkerState));
  }
}

bool Worker::holds_up_settling(const Live& live) const {
  if (!settling_->counts) return live.completion != nullptr;
  return live.epoch < worker_state_.epoch || live.round <= (*settling_->counts)[live.key];
}

Worker::Live& Worker::find(Ticket ticket) {
  const auto found = live_.find(ticket);
  WireReader::require(found != live_.end());
  return found->second;
}

}  // namespace gradwire::store

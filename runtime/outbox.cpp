#include "runtime/outbox.hpp"

#include <algorithm>

namespace gradwire {
namespace {

using namespace std::chrono_literals;

/// No window holds back a rank's traffic with itself, so this bounds a step.
constexpr std::size_t kStepBytes = std::size_t{512} << 10;
constexpr std::size_t kHeaderBytes = 48;
/// One on the wire, one behind it, and one whose acknowledgement is on its way back.
constexpr std::size_t kFewestFragmentsInFlight = 3;
constexpr Duration kSilence = 100ms;

}  // namespace

Outbox::Outbox(ServiceHost& host, Channel channel, JobShape peers, std::optional<std::uint8_t> mark)
    : host_(host),
      channel_(channel),
      mark_(mark),
      flow_(host.window(), peers, host.pace_settings()),
      queue_(host.policy()) {}

void Outbox::enqueue(int priority, std::size_t fragments, Emit emit) {
  queue_.push({.id = next_id_, .priority = priority, .units = fragments, .max_units = 1});
  queued_.emplace(next_id_++, Queued{fragments, std::move(emit)});
}

WireWriter& Outbox::fragment_to(int peer, std::size_t bytes, std::size_t bytes_beside) {
  const std::size_t written = bytes + kHeaderBytes;
  bytes = written + bytes_beside;
  Peer& to = peers_[peer];
  if (to.fragment_bytes > 0 && to.fragment_bytes + bytes > message_limit()) post(peer);
  to.fragment_bytes += bytes;
  bytes_this_step_ += bytes;
  largest_fragment_ = std::max(largest_fragment_, bytes);
  if (peer != host_.rank()) unposted_bytes_ += bytes;
  // A large fragment is seldom alone, and growing the message would copy it.
  const bool more = written > 16 * kHeaderBytes && !queue_.empty();
  return message_to(peer, std::max(written, more ? message_limit() : 0));
}

void Outbox::on_own_record(int peer, OwnRecord record, WireReader& reader) {
  Peer& from = peers_[peer];
  if (record == OwnRecord::kAckRequest) {
    message_to(peer, 0);
    ++from.acks_owed;
    return;
  }
  std::size_t messages = reader.number(from.in_flight.size());
  if (const std::size_t window = reader.number(); window != from.window_bytes) {
    from.window_bytes = window;
    largest_peer_window_ = 0;
    for (const auto& [rank, each] : peers_) {
      largest_peer_window_ = std::max(largest_peer_window_, each.window_bytes);
    }
  }
  from.since = host_.now();
  for (; messages > 0; --messages) {
    flow_.on_finish(host_.now(), from.in_flight.front());
    from.in_flight.pop_front();
  }
}

bool Outbox::step() {
  bytes_this_step_ = 0;
  if (!queue_.empty()) {
    flow_.set_delay(peers_.size() == 1 ? host_.delay_to(peers_.begin()->first)
                                       : host_.longest_delay());
  }
  while (!queue_.empty() && bytes_this_step_ < kStepBytes) {
    priority_ = queue_.top_priority();
    if (!has_room()) break;
    const Segment next = queue_.pop({.slice_bytes = 1}).segments.front();
    Queued& queued = queued_.at(next.operation);
    queued.emit(next.offset);
    if (next.offset + 1 == queued.fragments) queued_.erase(next.operation);
  }
  const bool worked = !written_to_.empty();
  for (const int peer : written_to_) {
    if (peers_[peer].message) post(peer);
  }
  written_to_.clear();
  flow_.demand(priority_, /*is_backlogged=*/!queue_.empty());
  return worked;
}

std::optional<Duration> Outbox::nap() const {
  if (flow_.bytes_in_flight() == 0) return std::nullopt;
  // Half of them have arrived, and only their acknowledgements are still under way.
  return flow_.nap(flow_.bytes_in_flight() / 2);
}

std::optional<TimePoint> Outbox::unacknowledged_since() const {
  std::optional<TimePoint> oldest;
  for (const auto& [rank, peer] : peers_) {
    if (!peer.in_flight.empty()) oldest = std::min(oldest.value_or(peer.since), peer.since);
  }
  return oldest;
}

RankSet Outbox::silent_peers() const {
  RankSet silent;
  for (const auto& [rank, peer] : peers_) {
    const Duration patience = kSilence + 4 * host_.delay_to(rank);
    if (!peer.in_flight.empty() && host_.now() - peer.since > patience) silent.insert(rank);
  }
  return silent;
}

WireWriter& Outbox::message_to(int peer, std::size_t expected_bytes) {
  expected_bytes += 4 * kHeaderBytes;
  std::optional<WireWriter>& message = peers_[peer].message;
  if (!message) {
    message = ServiceHost::message(channel_, expected_bytes);
    if (mark_) message->fixed(*mark_);
    written_to_.push_back(peer);
  }
  message->reserve(expected_bytes);
  return *message;
}

void Outbox::post(int peer) {
  Peer& to = peers_[peer];
  if (to.acks_owed > 0) {
    to.message->choice(OwnRecord::kAck);
    to.message->number(std::exchange(to.acks_owed, 0));
    to.message->number(flow_.bytes_in_flight() > 0 ? flow_.window_bytes() : 0);
  }
  const std::size_t bytes = std::exchange(to.fragment_bytes, 0);
  if (bytes > 0) ++host_.stats().slices;
  if (bytes > 0 && peer != host_.rank()) {
    to.message->choice(OwnRecord::kAckRequest);
    if (to.in_flight.empty()) to.since = host_.now();
    to.in_flight.push_back({.bytes = bytes,
                            .link_bytes = host_.shares_host(peer) ? 0 : bytes,
                            .hops = 2,
                            .began = host_.now()});
    unposted_bytes_ -= bytes;
    flow_.on_start(host_.now(), bytes);
  }
  host_.post(peer, *std::exchange(to.message, std::nullopt));
}

// The transport cuts a message of over kEagerBytes up, and copies it to put it together again.
std::size_t Outbox::message_limit() const {
  const PaceSettings settings = host_.pace_settings();
  return settings.fusion_bytes.value_or(
      settings.slice_bytes.value_or(std::min(flow_.message_bytes(), kEagerBytes)));
}

bool Outbox::has_room() const {
  // An acknowledgement queues behind its sender's own fragments. That starves whichever of two
  // ranks has the smaller window, so all take the largest.
  const std::size_t window = host_.pace_settings().window_bytes.value_or(std::max(
      {flow_.window_bytes(), largest_peer_window_, kFewestFragmentsInFlight * largest_fragment_}));
  const std::size_t held = flow_.bytes_in_flight() + unposted_bytes_;
  return held == 0 ||
         static_cast<double>(held) < static_cast<double>(window) * flow_.share(priority_);
}

}  // namespace gradwire

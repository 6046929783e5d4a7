#include "runtime/store/service/outbox.hpp"

#include <algorithm>

namespace gradwire::store {
namespace {

using namespace std::chrono_literals;

/// No window holds back a rank's traffic with its own shard, so this bounds a step.
constexpr std::size_t kStepBytes = std::size_t{512} << 10;
/// The transport cuts a longer message up, and copies it to put it together again.
constexpr std::size_t kWholeMessageBytes = std::size_t{63} << 10;
constexpr std::size_t kHeaderBytes = 48;
/// One on the wire, one behind it, and one whose acknowledgement is on its way back.
constexpr std::size_t kFewestFragmentsInFlight = 3;
constexpr std::size_t kWindowsInARun = 16;
constexpr Duration kSilence = 100ms;

}  // namespace

Outbox::Outbox(ServiceHost& host, Channel channel)
    : host_(host),
      channel_(channel),
      pacer_(host.shape(), host.pace_settings()),
      queue_(host.policy()),
      peers_(host.shape().ranks) {}

void Outbox::enqueue(int priority, std::size_t fragments, Emit emit) {
  queue_.push({.id = next_id_, .priority = priority, .units = fragments, .max_units = 1});
  queued_.emplace(next_id_++, Queued{fragments, std::move(emit)});
}

WireWriter& Outbox::fragment_to(int peer, std::size_t bytes) {
  bytes += kHeaderBytes;
  Peer& to = peers_[peer];
  if (to.fragment_bytes > 0 && to.fragment_bytes + bytes > message_limit()) post(peer);
  to.fragment_bytes += bytes;
  bytes_this_step_ += bytes;
  largest_fragment_ = std::max(largest_fragment_, bytes);
  if (peer != host_.rank()) bytes_in_flight_ += bytes;
  // A large fragment is seldom alone, and growing the message would copy it.
  const bool more = bytes > 16 * kHeaderBytes && !queue_.empty();
  return message_to(peer, std::max(bytes, more ? message_limit() : 0) + 4 * kHeaderBytes);
}

WireWriter& Outbox::notice(int peer, Record record) {
  WireWriter& writer = message_to(peer, 4 * kHeaderBytes);
  writer.choice(record);
  return writer;
}

void Outbox::on_ack_request(int peer) {
  message_to(peer, 4 * kHeaderBytes);
  ++peers_[peer].acks_owed;
}

void Outbox::on_ack(int peer, WireReader& reader) {
  Peer& from = peers_[peer];
  std::size_t messages = reader.number(from.in_flight.size());
  if (const std::size_t window = reader.number(); window != from.window_bytes) {
    from.window_bytes = window;
    largest_peer_window_ = 0;
    for (const Peer& each : peers_) {
      largest_peer_window_ = std::max(largest_peer_window_, each.window_bytes);
    }
  }
  from.since = host_.now();
  for (; messages > 0; --messages) {
    const std::size_t bytes = from.in_flight.front();
    from.in_flight.pop_front();
    bytes_in_flight_ -= bytes;
    if (!host_.shares_host(peer)) measure_link(bytes);
  }
}

bool Outbox::step() {
  bytes_this_step_ = 0;
  while (!queue_.empty() && window_open() && bytes_this_step_ < kStepBytes) {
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
  return worked;
}

std::optional<Duration> Outbox::nap() const {
  if (bytes_in_flight_ == 0) return std::nullopt;
  // Half of them have arrived, and only their acknowledgements are still under way.
  return pacer_.nap(bytes_in_flight_ / 2);
}

RankSet Outbox::silent_peers() const {
  RankSet silent;
  for (int rank = 0; rank < static_cast<int>(peers_.size()); ++rank) {
    const Peer& peer = peers_[rank];
    if (!peer.in_flight.empty() && host_.now() - peer.since > kSilence) silent.insert(rank);
  }
  return silent;
}

// Acknowledgements that have queued behind fragments arrive in bursts of up to a window. Timed one
// by one they would show a link several times too fast, so the pacer sees only long runs of them.
void Outbox::measure_link(std::size_t acknowledged_bytes) {
  run_bytes_ += acknowledged_bytes;
  if (--link_messages_ > 0 && run_bytes_ < kWindowsInARun * pacer_.window_bytes()) return;
  pacer_.on_finish(host_.now(), std::exchange(run_bytes_, 0));
  if (link_messages_ > 0) pacer_.on_start(host_.now());
}

WireWriter& Outbox::message_to(int peer, std::size_t expected_bytes) {
  std::optional<WireWriter>& message = peers_[peer].message;
  if (!message) {
    message = ServiceHost::message(channel_, expected_bytes);
    written_to_.push_back(peer);
  }
  message->reserve(expected_bytes);
  return *message;
}

void Outbox::post(int peer) {
  Peer& to = peers_[peer];
  if (to.acks_owed > 0) {
    to.message->choice(Record::kAck);
    to.message->number(std::exchange(to.acks_owed, 0));
    to.message->number(pacer_.window_bytes());
  }
  const std::size_t bytes = std::exchange(to.fragment_bytes, 0);
  if (bytes > 0) ++host_.stats().slices;
  if (bytes > 0 && peer != host_.rank()) {
    to.message->choice(Record::kAckRequest);
    if (to.in_flight.empty()) to.since = host_.now();
    to.in_flight.push_back(bytes);
    if (!host_.shares_host(peer) && link_messages_++ == 0) pacer_.on_start(host_.now());
  }
  host_.post(peer, *std::exchange(to.message, std::nullopt));
}

std::size_t Outbox::message_limit() const {
  const PaceSettings settings = host_.pace_settings();
  return settings.fusion_bytes.value_or(
      settings.slice_bytes.value_or(std::min(pacer_.message_bytes(), kWholeMessageBytes)));
}

bool Outbox::window_open() const {
  // An acknowledgement queues behind its sender's own fragments. That doubles the round trip, and
  // starves whichever of two ranks has the smaller window, so all take the largest.
  const std::size_t paced = 2 * std::max(pacer_.window_bytes(), largest_peer_window_);
  const std::size_t window = host_.pace_settings().window_bytes.value_or(
      std::max(paced, kFewestFragmentsInFlight * largest_fragment_));
  return bytes_in_flight_ == 0 || bytes_in_flight_ < window;
}

}  // namespace gradwire::store

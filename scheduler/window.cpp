#include "scheduler/window.hpp"

#include <algorithm>

#include "common/caches.hpp"

namespace gradwire {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kKiB = 1024;

constexpr double kMessageSeconds = 0.6e-3;
// What queues at each hop: a few naps, or a few polls on a link too fast for napping.
constexpr double kNappingSeconds = 2.8e-3;
constexpr double kPollingSeconds = 0.25e-3;
constexpr double kMaxQueuedBytes = 12 << 20;
constexpr std::size_t kMinMessageBytes = 8 * kKiB;
// A faster link is taken to be remote memory access, where a handshake saves the copies.
constexpr double kFastestTcpBytesPerSecond = 6e9;
constexpr std::size_t kMaxMessageBytes = 512 * kKiB;
// A codec that has let little through may let much through at any moment.
constexpr double kLeastLoad = 0.125;
constexpr Duration kShortestNap = 100us;
constexpr Duration kLongestNap = 2ms;

}  // namespace

// It stays in the core's own cache between being copied and being reduced.
std::size_t host_slice_bytes(int ranks) {
  const std::size_t fitting = std::clamp(caches().core_bytes / 4, 128 * kKiB, 512 * kKiB);
  return std::max(fitting, static_cast<std::size_t>(ranks) * 32 * kKiB);
}

Flow::Flow(Window& window, JobShape shape, PaceSettings settings)
    : window_(window),
      shape_(shape),
      settings_(settings),
      delay_(shape.latency),
      load_(shape.ranks == 2 ? 1 : std::max((shape.hosts - 1.0) / shape.ranks, kLeastLoad)) {}

Flow::~Flow() {
  if (demand_ > 0) std::erase(window_.flows_, this);
  if (transfers_ > 0) window_.transfers_ -= transfers_;
}

double Flow::ideal_message_bytes() const {
  return window_.pacer_.link_rate() * kMessageSeconds / (shape_.hosts - 1);
}

bool Flow::polls() const { return !uses_link() || ideal_message_bytes() >= 4 * kEagerBytes; }

std::size_t Flow::message_bytes() const {
  if (!uses_link()) return host_slice_bytes(1);
  const bool is_tcp = !polls() || window_.pacer_.link_rate() <= kFastestTcpBytesPerSecond;
  return std::clamp(static_cast<std::size_t>(ideal_message_bytes()), kMinMessageBytes,
                    is_tcp ? kEagerBytes : kMaxMessageBytes);
}

std::size_t Flow::slice_bytes() const {
  if (settings_.slice_bytes) return *settings_.slice_bytes;
  if (!uses_link()) return host_slice_bytes(shape_.ranks);
  // Two ranks that nap get a slice that is small enough to swap.
  const int messages = shape_.ranks == 2 && !polls() ? 1 : shape_.ranks;
  return message_bytes() * static_cast<std::size_t>(messages);
}

double Flow::hop_delay_seconds() const { return to_seconds(delay_) * (shakes_hands_ ? 3 : 1); }

double Flow::hop_queue_seconds() const {
  const Pacer& pacer = window_.pacer_;
  // A short delay is mostly the hosts' own, and swings to several times the least that was seen.
  const double swing = 3 * to_seconds(std::min<Duration>(delay_, kLongDelay / 4));
  return (polls() ? kPollingSeconds : kNappingSeconds) + swing + pacer.slack_seconds();
}

std::size_t Flow::bytes_in_a_delay() const {
  if (!uses_link() || settings_.window_bytes) return 0;
  const Pacer& pacer = window_.pacer_;
  return static_cast<std::size_t>(pacer.link_rate() / load_ * pacer.gain() * hop_delay_seconds() /
                                  hops_);
}

std::size_t Flow::queued_bytes() const {
  if (settings_.window_bytes) return *settings_.window_bytes;
  if (!uses_link()) return 2 * slice_bytes();
  const double wanted = window_.pacer_.link_rate() / load_ * hop_queue_seconds();
  return std::max(static_cast<std::size_t>(std::min(wanted, kMaxQueuedBytes)),
                  (polls() ? 8 : 3) * slice_bytes());
}

std::size_t Flow::window_bytes() const {
  return queued_bytes() + bytes_in_a_delay() * static_cast<std::size_t>(hops_);
}

// Less urgent flows do not count: they shrink, and a more urgent one need not wait for that.
double Flow::share(int priority) const {
  if (!uses_link()) return 1;
  if (window_.is_closed_) return 0;
  double left = 1;
  double of_equals = 0;
  int equals = 1;
  for (const Flow* other : window_.flows_) {
    if (other == this || other->priority_ < priority) continue;
    if (other->priority_ > priority) {
      left = std::max(left - other->demand_, 0.0);
    } else {
      of_equals += other->demand_;
      ++equals;
    }
  }
  return std::max(left - of_equals, left / equals);
}

void Flow::on_start(TimePoint now, std::size_t bytes) {
  bytes_in_flight_ += bytes;
  if (!uses_link()) return;
  ++transfers_;
  ++window_.begun_;
  if (window_.transfers_++ == 0) window_.pacer_.on_busy(now);
}

void Flow::on_finish(TimePoint now, const Transfer& transfer) {
  bytes_in_flight_ -= transfer.bytes;
  if (!uses_link()) return;
  const auto bytes = static_cast<double>(transfer.bytes);
  // A large transfer says more about those to come than a small one.
  const double weight = std::min(bytes / static_cast<double>(message_bytes()), 1.0);
  if (weight > 0) {
    const double load = static_cast<double>(transfer.link_bytes) / transfer.hops / bytes;
    load_ = std::max(load_ + (load - load_) * weight / 4, kLeastLoad);
  }
  if (weight >= 0.5) {
    hops_ = transfer.hops;
    shakes_hands_ = transfer.shook_hands;
  }
  Pacer& pacer = window_.pacer_;
  const double delay = transfer.hops * hop_delay_seconds();
  const double allowed = delay * pacer.gain() + transfer.hops * hop_queue_seconds();
  --transfers_;
  pacer.on_finish(now,
                  {transfer.link_bytes, transfer.hops, now - transfer.began, from_seconds(delay),
                   from_seconds(allowed)},
                  /*was_last=*/--window_.transfers_ == 0);
}

void Flow::demand(int priority, bool is_backlogged) {
  if (!uses_link()) return;
  const double held = static_cast<double>(bytes_in_flight_) / static_cast<double>(window_bytes());
  const double wanted = is_backlogged ? 1 : held;
  if (demand_ == 0 && wanted > 0) window_.flows_.push_back(this);
  if (demand_ > 0 && wanted == 0) std::erase(window_.flows_, this);
  demand_ = wanted;
  priority_ = priority;
}

Duration Flow::nap(std::size_t bytes) const {
  if (polls()) return {};
  const Duration drain =
      from_seconds(static_cast<double>(bytes) / shape_.local_ranks / window_.pacer_.link_rate());
  const Duration nap = std::min(drain / 6, kLongestNap);
  return nap < kShortestNap ? Duration{} : nap;
}

}  // namespace gradwire

#include "runtime/heartbeat.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace gradwire {
namespace {

constexpr int kBeatsInTimeout = 10;

}  // namespace

Heartbeat::Heartbeat(ServiceHost& host, const Transport& transport, Duration timeout)
    : host_(host),
      transport_(transport),
      timeout_(timeout),
      ranks_(host.shape().ranks),
      beats_(timeout > Duration{} && ranks_ > 1),
      listens_(beats_) {}

void Heartbeat::step() {
  const TimePoint now = host_.now();
  if (beats_ && now >= next_beat_) beat(/*is_last=*/false);
  if (!listens_) return;
  // A pause of this rank's own counts for little: the other has most likely had the same work.
  const Duration elapsed = now - std::exchange(last_step_, now).value_or(now);
  silence_ += std::min(elapsed, timeout_ / kBeatsInTimeout);
  // A beat may be queued behind other messages, so each of those counts as one.
  const int before = (host_.rank() + ranks_ - 1) % ranks_;
  const std::uint64_t heard = transport_.messages_from(before);
  if (std::exchange(messages_heard_, heard) != heard) silence_ = {};
  if (silence_ < timeout_) return;
  throw TimeoutError(fmt::format(
      "timed out: rank {} gave no sign of life for {:g} s (GRADWIRE_PEER_TIMEOUT_SECONDS): it was "
      "killed, frozen or cut off",
      before, to_seconds(timeout_)));
}

void Heartbeat::beat(bool is_last) {
  next_beat_ = host_.now() + timeout_ / kBeatsInTimeout;
  WireWriter message = ServiceHost::message(kChannel);
  message.choice(is_last);
  host_.post((host_.rank() + 1) % ranks_, std::move(message));
}

void Heartbeat::on_message(ConstBytes body) {
  if (WireReader(body).choice(true)) listens_ = false;
}

void Heartbeat::stop() {
  listens_ = false;
  if (std::exchange(beats_, false)) beat(/*is_last=*/true);
}

}  // namespace gradwire

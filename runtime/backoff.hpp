// What a thread does after a step that found nothing to do: spin, yield, or nap, and for how long.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "runtime/service.hpp"

namespace gradwire {

class Backoff {
 public:
  Backoff(Duration spin, TimePoint now) : spin_(spin), last_progress_(now) {}

  void reset() { progressed_ = true; }

  /// Zero means: go on polling.
  Duration nap(PollHint poll_hint, TimePoint now) {
    using namespace std::chrono_literals;
    if (std::exchange(progressed_, false)) last_progress_ = now;
    if (poll_hint.mode == PollHint::kIdle) return poll_hint.nap;
    // A wait pays for its naps with a bounded fraction of its own length.
    const Duration idle = now - last_progress_;
    const Duration patient = std::min<Duration>(idle / 64, 10ms);
    if (poll_hint.mode == PollHint::kStreaming) return std::max(poll_hint.nap, patient);
    if (idle < (now < crowded_until ? kBusySpin : spin_)) return {};
    const Duration eager = std::clamp<Duration>(idle / 8, 20us, 500us);
    return std::min(poll_hint.nap, std::max(eager, patient));
  }

  /// Call between polls. It offers the core to a peer that may be waiting for it. A busy thread
  /// that takes it instead keeps it for milliseconds, whereas a napping thread gets it back as soon
  /// as it is woken; so after a slow yield this thread naps for a while.
  void relax(TimePoint now) {
    using namespace std::chrono_literals;
    if (now - last_progress_ < kBusySpin) return;
    std::this_thread::yield();
    const Duration away = std::chrono::steady_clock::now() - now;
    if (away > 500us) crowded_until = now + std::min<Duration>(16 * away, 100ms);
  }

 private:
  static constexpr Duration kBusySpin = std::chrono::microseconds(15);
  static inline thread_local TimePoint crowded_until{};

  Duration spin_;
  TimePoint last_progress_;
  bool progressed_ = false;
};

}  // namespace gradwire

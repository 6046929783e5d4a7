#include "scheduler/pacer.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace gradwire {
namespace {

using namespace std::chrono_literals;

constexpr double kFirstGuessBytesPerSecond = 12.5e6;
constexpr double kMostFirstWindowBytes = 128 << 10;
// A few of the kernel's time slices, which is how long a busy core keeps the coordinator waiting.
constexpr double kBusyCoreSeconds = 12e-3;
constexpr double kSlackMemorySeconds = 0.1;
constexpr std::size_t kSmallBytes = std::size_t{8} << 10;
// Fewer bytes would mistake a switch's burst allowance for the link's rate, and less time a burst
// of acknowledgements.
constexpr std::size_t kMinSampleBytes = std::size_t{512} << 10;
constexpr Duration kSteadySample = 30ms;
// Spread over this time, a burst allowance adds little.
constexpr Duration kLongSample = 100ms;

}  // namespace

Pacer::Pacer(int local_ranks, Duration delay)
    : link_rate_(std::min(kFirstGuessBytesPerSecond,
                          kMostFirstWindowBytes / to_seconds(std::max<Duration>(2 * delay, 1us))) /
                 local_ranks) {}

void Pacer::on_busy(TimePoint now) {
  // A rank that was kept from its core finds the bytes waiting, and would take that for speed.
  head_start_ = now - std::min(now, std::max(announced_at_, counted_until_));
  announced_at_ = TimePoint::max();
  counted_until_ = now;
  is_first_to_end_ = true;
}

void Pacer::on_finish(TimePoint now, const Transit& transit, bool was_last) {
  const Duration elapsed = now - std::exchange(counted_until_, now);
  // A small transfer on its own measures latency, not rate.
  if (was_last && transit.link_bytes < kSmallBytes) return;
  note_gap(std::exchange(is_first_to_end_, false) ? elapsed - transit.delay : elapsed, transit);
  sample_time_ += elapsed + std::exchange(head_start_, {});
  sample_bytes_ += transit.link_bytes;
  sample_was_late_ |= transit.taken > transit.allowed;
  const Duration enough = is_growing_ ? transit.allowed : transit.allowed * 3 / 2 + kSteadySample;
  const bool is_long = is_growing_ && sample_time_ > kLongSample;
  if (sample_bytes_ >= kMinSampleBytes / (is_long ? 8 : 1) && sample_time_ > enough) end_sample();
}

void Pacer::end_sample() {
  const double rate = static_cast<double>(std::exchange(sample_bytes_, 0)) /
                      to_seconds(std::exchange(sample_time_, {}));
  // While every transfer is on time, a low rate shows only that there was little to send.
  if (!std::exchange(sample_was_late_, false) && rate < 0.8 * link_rate_) return;
  is_growing_ = rate > 1.15 * link_rate_;
  // A busy core or a late peer lowers a sample, so the best recent one is the truest.
  samples_[sample_count_++ % samples_.size()] = rate;
  link_rate_ = std::ranges::max(samples_);
}

// What is queued keeps the link busy through a gap. Beyond that it runs dry, as it does behind a
// busy core, or for the round trips in which TCP resends a lost packet.
void Pacer::note_gap(Duration gap, const Transit& transit) {
  const double seconds = to_seconds(std::max<Duration>(gap, {}));
  const double delay = to_seconds(transit.delay);
  const double queued = std::max(to_seconds(transit.allowed) - delay,
                                 static_cast<double>(transit.link_bytes) / link_rate_);
  slack_seconds_ *= std::exp(-seconds / (kSlackMemorySeconds + 20 * delay));
  if (seconds <= queued) return;
  const double most = (kBusyCoreSeconds + 4 * delay) / transit.hops;
  slack_seconds_ = std::min(slack_seconds_ + (seconds - queued) / transit.hops, most);
}

}  // namespace gradwire

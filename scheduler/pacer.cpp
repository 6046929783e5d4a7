#include "scheduler/pacer.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/algorithm_choice.hpp"

namespace gradwire {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kKiB = 1024;
constexpr std::size_t kMiB = kKiB * kKiB;

constexpr double kFirstGuessBytesPerSecond = 125e6;
constexpr double kMessageSeconds = 0.6e-3;
// What the window holds for each hop: a few naps, or a few polls on a link too fast for napping.
constexpr double kNappingSeconds = 2.8e-3;
constexpr double kPollingSeconds = 0.25e-3;
// A few of the kernel's time slices, which is how long a busy core keeps the coordinator waiting.
constexpr double kMaxSlackSeconds = 12e-3;
constexpr double kSlackMemorySeconds = 0.1;
constexpr std::size_t kMinMessageBytes = 8 * kKiB;
// Up to this size MPI over TCP sends at once. A larger message waits for a handshake.
constexpr std::size_t kEagerBytes = 63 * kKiB;
// A faster link is taken to be remote memory access, where a handshake saves the copies.
constexpr double kFastestTcpBytesPerSecond = 6e9;
constexpr std::size_t kMaxMessageBytes = 512 * kKiB;
constexpr std::size_t kMaxWindowBytes = 12 * kMiB;
// A host's slices stay in the L2 cache between being copied and being reduced.
constexpr std::size_t kHostSliceBytes = 256 * kKiB;
// Shorter samples would mistake a switch's burst allowance for the link's rate.
constexpr std::size_t kMinSampleBytes = 512 * kKiB;
constexpr Duration kShortestNap = 100us;
constexpr Duration kLongestNap = 2ms;

}  // namespace

Pacer::Pacer(JobShape shape, PaceSettings settings)
    : shape_(shape),
      settings_(settings),
      link_rate_(kFirstGuessBytesPerSecond / shape.local_ranks) {
  resize();
}

void Pacer::on_start(TimePoint now) {
  if (in_flight_++ > 0) return;
  // A rank that was kept from its core finds the bytes waiting, and would take that for speed.
  head_start_ = now - std::min(now, std::max(announced_at_, counted_until_));
  counted_until_ = now;
}

void Pacer::on_finish(TimePoint now, std::size_t link_bytes) {
  const Duration elapsed = now - std::exchange(counted_until_, now);
  // A small transfer on its own measures latency, not rate.
  if (--in_flight_ == 0 && link_bytes < kMinMessageBytes) return;
  // More than a window is a run of transfers, whose time tells nothing of the gaps in it.
  if (link_bytes <= window_bytes_) note_gap(elapsed);
  sample_time_ += elapsed + std::exchange(head_start_, {});
  sample_bytes_ += link_bytes;
  if (sample_bytes_ < std::max(kMinSampleBytes, 2 * window_bytes_) || sample_time_ <= 0ns) return;

  // A busy core or a late peer lowers a sample, so the best recent one is the truest.
  samples_[sample_count_++ % samples_.size()] =
      static_cast<double>(sample_bytes_) / to_seconds(sample_time_);
  link_rate_ = *std::max_element(samples_.begin(), samples_.end());
  sample_time_ = {};
  sample_bytes_ = 0;
  resize();
}

void Pacer::note_gap(Duration gap) {
  if (shape_.hosts == 1) return;
  const double seconds = to_seconds(gap);
  const double link_bytes_per_byte = 2.0 * (shape_.hosts - 1) / shape_.ranks;
  const double dry_seconds =
      seconds - static_cast<double>(window_bytes_) * link_bytes_per_byte / link_rate_;
  slack_seconds_ *= std::exp(-seconds / kSlackMemorySeconds);
  if (dry_seconds <= 0) return;
  slack_seconds_ = std::min(slack_seconds_ + dry_seconds, kMaxSlackSeconds);
  resize();
}

void Pacer::resize() {
  const auto ranks = static_cast<std::size_t>(shape_.ranks);
  if (shape_.hosts == 1) {
    message_bytes_ = kHostSliceBytes;
    slice_bytes_ = settings_.slice_bytes.value_or(std::max(kHostSliceBytes, ranks * 32 * kKiB));
    window_bytes_ = settings_.window_bytes.value_or(2 * slice_bytes_);
    return;
  }
  const double peers = shape_.hosts - 1;
  message_bytes_ = std::clamp(static_cast<std::size_t>(link_rate_ * kMessageSeconds / peers),
                              kMinMessageBytes, kMaxMessageBytes);
  polls_ = message_bytes_ >= 4 * kEagerBytes;
  if (!polls_ || link_rate_ <= kFastestTcpBytesPerSecond) {
    message_bytes_ = std::min(message_bytes_, kEagerBytes);
  }

  // A slice is a message for each rank. Two ranks that nap get one that is small enough to swap.
  const std::size_t messages = ranks == 2 && !polls_ ? 1 : ranks;
  slice_bytes_ = settings_.slice_bytes.value_or(message_bytes_ * messages);
  const bool one_hop =
      choose_algorithm({shape_.ranks, shape_.hosts, slice_bytes_}) == Algorithm::kOneHop;

  const double seconds =
      (polls_ ? kPollingSeconds : kNappingSeconds) + 4 * to_seconds(shape_.latency);
  const double slice_rate = link_rate_ * static_cast<double>(ranks) / (2 * peers);
  const auto wanted =
      static_cast<std::size_t>(slice_rate * (seconds * (one_hop ? 1 : 2) + slack_seconds_));
  window_bytes_ = settings_.window_bytes.value_or(
      std::max(std::min(wanted, kMaxWindowBytes), (polls_ ? 8 : 3) * slice_bytes_));
}

Duration Pacer::nap(std::size_t bytes) const {
  if (shape_.hosts == 1 || polls_) return {};
  const Duration drain = from_seconds(static_cast<double>(bytes) / shape_.local_ranks / link_rate_);
  const Duration nap = std::min(drain / 6, kLongestNap);
  return nap < kShortestNap ? Duration{} : nap;
}

}  // namespace gradwire

// Sizes the slices that NCCL carries. One launch costs tens of microseconds whatever it moves, so a
// slice holds about a millisecond of traffic, at the rate that earlier ones ended on the device.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "scheduler/window.hpp"

namespace gradwire {

class DevicePacer {
 public:
  /// One is on the wire while the next is packed and the last unpacked. Nothing overtakes them.
  static constexpr std::size_t kSlicesInFlight = 3;

  DevicePacer(JobShape shape, PaceSettings settings)
      : settings_(settings), slice_bytes_(shape.hosts == 1 ? kMostBytes : kMostBytes / 16) {}

  void on_finish(TimePoint issued_at, TimePoint now, std::size_t bytes) {
    // Slices take the wire one at a time, so this one had it from the end of the last.
    const Duration elapsed = now - std::max(issued_at, last_finish_);
    last_finish_ = now;
    if (bytes < std::min(slice_bytes_, kMostBytes / 16) / 2) return;
    sample_time_ += elapsed;
    sample_bytes_ += bytes;
    if (++sample_slices_ < 2 * kSlicesInFlight || sample_time_ <= Duration{}) return;

    // A late peer only ever lowers a sample, so the best recent one is the truest.
    rates_[samples_++ % rates_.size()] =
        static_cast<double>(sample_bytes_) / to_seconds(sample_time_);
    const double wanted = std::ranges::max(rates_) * kSliceSeconds;
    slice_bytes_ = std::bit_floor(static_cast<std::size_t>(
        std::clamp(wanted, static_cast<double>(kLeastBytes), static_cast<double>(kMostBytes))));
    sample_time_ = {};
    sample_bytes_ = sample_slices_ = 0;
  }

  [[nodiscard]] std::size_t slice_bytes() const {
    return settings_.slice_bytes.value_or(slice_bytes_);
  }

  /// A caller that `is_hurried` needs the slices queued now, and can bring nothing more urgent.
  [[nodiscard]] bool has_room(std::size_t slices, std::size_t bytes, bool is_hurried) const {
    if (is_hurried && bytes < kMostHurriedBytes) return true;
    return settings_.window_bytes ? bytes < *settings_.window_bytes : slices < kSlicesInFlight;
  }

 private:
  static constexpr std::size_t kLeastBytes = std::size_t{256} << 10;
  static constexpr std::size_t kMostBytes = std::size_t{64} << 20;
  /// Bounds the scratch of the slices in flight.
  static constexpr std::size_t kMostHurriedBytes = std::size_t{512} << 20;
  static constexpr double kSliceSeconds = 1e-3;

  PaceSettings settings_;
  std::size_t slice_bytes_;
  TimePoint last_finish_{};
  Duration sample_time_{};
  std::size_t sample_bytes_ = 0;
  std::size_t sample_slices_ = 0;
  std::array<double, 4> rates_{};
  std::size_t samples_ = 0;
};

}  // namespace gradwire

// MPI's handshake for large messages, and the slices that avoid it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "scheduler/slice_queue.hpp"

namespace gradwire {

/// Up to this size MPI over TCP sends at once. A larger message waits for a handshake, which costs
/// a nap at each end, and so pays only on a link that is too fast for napping.
inline constexpr std::size_t kEagerBytes = std::size_t{63} << 10;

/// Even there it pays only with other slices in flight to hide it. A round that brings little is
/// therefore cut so that each rank's part of a slice leaves at once.
inline std::size_t slice_bytes_for(std::span<const Job> round, std::size_t slice_bytes, int ranks) {
  constexpr std::uint64_t kFewSlices = 5;
  const std::size_t eager_slice_bytes = kEagerBytes * static_cast<std::size_t>(ranks);
  std::uint64_t bytes = 0;
  for (const Job& job : round) bytes += job.units * job.unit_bits / 8;
  return bytes > kFewSlices * eager_slice_bytes ? slice_bytes
                                                : std::min(slice_bytes, eager_slice_bytes);
}

}  // namespace gradwire

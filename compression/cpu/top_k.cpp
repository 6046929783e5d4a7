// A sample gives a bar that a little more than k elements clear. The pass that updates the residual
// gathers those, and a selection among them settles the exact k. If too many clear the bar, it is
// raised on the way; if too few do, a second pass starts from no bar at all.
#include "compression/cpu/top_k.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

#include "compression/cpu/kernels.hpp"
#include "compression/format/sparse.hpp"

namespace gradwire {
namespace {

constexpr std::size_t kElementsPerSample = 128;
constexpr std::size_t kMaxSamples = 16384;

/// The `rank`-th largest, counting from 1. Reorders `magnitudes`.
std::uint32_t nth_largest(std::vector<std::uint32_t>& magnitudes, std::size_t rank) {
  const auto nth = magnitudes.begin() + static_cast<std::ptrdiff_t>(rank - 1);
  std::nth_element(magnitudes.begin(), nth, magnitudes.end(), std::greater<>());
  return *nth;
}

/// Cuts more than `k` entries down to the top k, and returns the least magnitude with which a
/// later element would still get in.
std::uint32_t keep_top(Entries& entries, std::size_t k) {
  std::vector<std::uint32_t> magnitudes(entries.size());
  std::ranges::transform(entries, magnitudes.begin(),
                         [](const Entry entry) { return magnitude_bits(entry.value); });
  const std::uint32_t kth = nth_largest(magnitudes, k);
  // Every inf and NaN is above the cut, even if there are more than k.
  const std::uint32_t cut = std::min(kth, kFloatInfinityBits - 1);
  auto ties = std::ranges::count(std::span(magnitudes).first(k), cut);

  std::size_t kept = 0;
  for (const Entry entry : entries) {
    const std::uint32_t magnitude = magnitude_bits(entry.value);
    entries[kept] = entry;
    kept += static_cast<std::size_t>(magnitude > cut);
    if (magnitude == cut && ties-- > 0) ++kept;
  }
  entries.resize(kept);
  return cut + 1;
}

/// The top k of those elements that reach `least_magnitude`.
Entries scan(const Gradient& gradient, std::size_t k, std::uint32_t least_magnitude) {
  // Cutting only when the list has doubled keeps the work linear, whatever the order of the input.
  std::size_t most = 2 * k;
  Entries entries;
  entries.reserve(std::min(gradient.count, most + kTileElements));
  Picks picks;
  for (std::size_t first = 0; first < gradient.count; first += kTileElements) {
    const std::size_t count = std::min(kTileElements, gradient.count - first);
    pick(part_of(gradient, first, count), least_magnitude, Picked::kCandidates, picks);
    for (const std::uint16_t i : picks.picked()) {
      entries.push_back({first + i, picks.x[i]});
    }
    if (entries.size() > most) {
      least_magnitude = keep_top(entries, k);
      most = 2 * entries.size();
    }
  }
  finish_picking(gradient);
  if (entries.size() > k) keep_top(entries, k);
  return entries;
}

/// Scans again without a bar. The first scan, which gave `found`, has put x in the residual,
/// except where x is not finite: those go in for the time of this scan.
Entries rescan(const Gradient& gradient, std::size_t k, Entries found) {
  float* const residual = gradient.residual.after;
  if (residual == nullptr) return scan(gradient, k, kLeastNonzeroMagnitude);
  std::erase_if(found, [](const Entry entry) { return is_finite(entry.value); });
  const auto swap_with_residual = [&] {
    for (Entry& entry : found) std::swap(entry.value, residual[entry.index]);
  };
  const Gradient x{reinterpret_cast<const std::byte*>(residual), DType::kFloat32, gradient.count};
  swap_with_residual();
  try {
    Entries entries = scan(x, k, kLeastNonzeroMagnitude);
    swap_with_residual();
    return entries;
  } catch (...) {
    swap_with_residual();
    throw;
  }
}

}  // namespace

std::uint32_t estimate_least_magnitude(const Gradient& gradient, std::size_t k) {
  const std::size_t samples = std::min(gradient.count / kElementsPerSample, kMaxSamples);
  if (samples == 0) return kLeastNonzeroMagnitude;
  // How many samples lie in the top k is about Poisson. This margin fails once in 10,000 tensors.
  const std::size_t stride = gradient.count / samples;
  const double expected = static_cast<double>(k) / static_cast<double>(stride);
  const auto rank = static_cast<std::size_t>(expected + 3.7 * std::sqrt(expected)) + 4;
  if (rank >= samples) return kLeastNonzeroMagnitude;

  // One sample from each stride, at a scrambled place: a fixed place could be one matrix column.
  std::vector<std::uint32_t> magnitudes(samples);
  std::uint64_t random = gradient.count;
  for (std::size_t i = 0; i < samples; ++i) {
    random = random * 6364136223846793005U + 1442695040888963407U;
    magnitudes[i] = magnitude_bits(x_of(gradient, i * stride + ((random >> 32) * stride >> 32)));
  }
  return std::clamp(nth_largest(magnitudes, rank), kLeastNonzeroMagnitude, kFloatInfinityBits);
}

Entries select_top_k(const Gradient& gradient, std::size_t k, std::uint32_t estimate) {
  Entries entries = scan(gradient, k, estimate);
  if (entries.size() >= k || estimate == kLeastNonzeroMagnitude) return entries;
  return rescan(gradient, k, std::move(entries));
}

Entries select_top_k(const Gradient& gradient, std::size_t k) {
  return select_top_k(gradient, k, estimate_least_magnitude(gradient, k));
}

}  // namespace gradwire

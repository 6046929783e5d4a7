// The kernels behind a norm. They add in an order that depends on the count alone, with no atomics,
// so every GPU gives the same bits on every run.
#pragma once

#include "compression/cuda/values.hpp"
#include "compression/format/sketch.hpp"

namespace gradwire::gpu {

/// Writes the sum of term(thread) over the team, as element `index` of the float64 array `to`.
template <class Team, class Term>
GRADWIRE_HOST_DEVICE void store_team_sum(Team& team, Term term, std::byte* to, std::size_t index) {
  auto* const sums = reinterpret_cast<std::byte*>(team.template words<2 * kThreads>());
  team.each([&](unsigned thread) { store<double>(sums, thread, term(thread)); });
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    team.each([&](unsigned thread) {
      if (thread >= half) return;
      const double sum = load<double>(sums, thread) + load<double>(sums, thread + half);
      store(half == 1 ? to : sums, half == 1 ? index : thread, sum);
    });
  }
}

/// Writes tiles() partial sums of a floating-point tensor's squares, in float64.
struct SumSquares {
  /// Enough to fill a large GPU, and few enough for one team to add up.
  static constexpr std::size_t kMostPartials = 512;

  const std::byte* from = nullptr;
  DType dtype = DType::kFloat32;
  std::size_t count = 0;
  std::byte* partials = nullptr;

  [[nodiscard]] constexpr std::size_t tiles() const {
    return lesser(divide_up(count, kTile), kMostPartials);
  }

  [[nodiscard]] GRADWIRE_HOST_DEVICE double squares_at(Place place) const {
    double sum = 0;
    if (dtype == DType::kFloat64) {
      for (unsigned i = 0; i < kPerThread && place.has(i); ++i) {
        const double value = load<double>(from, place.first + Place::offset(i));
        sum += value * value;
      }
      return sum;
    }
    const Values values = load_values(from, dtype, place);
    GRADWIRE_UNROLL for (unsigned i = 0; i < kPerThread; ++i) {
      sum += static_cast<double>(values[i]) * static_cast<double>(values[i]);
    }
    return sum;
  }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t partial, Team& team) const {
    const auto term = [&](unsigned thread) {
      double sum = 0;
      for (std::size_t tile = partial; tile * kTile < count; tile += kMostPartials) {
        sum += squares_at(Place(tile, thread, count));
      }
      return sum;
    };
    store_team_sum(team, term, partials, partial);
  }
};

/// Writes the sum of `first` and `count` partial sums.
struct AddPartials {
  double first = 0;
  const std::byte* partials = nullptr;
  std::size_t count = 0;
  std::byte* to = nullptr;

  [[nodiscard]] static std::size_t tiles() { return 1; }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t /*tile*/, Team& team) const {
    const auto term = [&](unsigned thread) {
      double sum = thread == 0 ? first : 0;
      for (std::size_t i = thread; i < count; i += kThreads) sum += load<double>(partials, i);
      return sum;
    };
    store_team_sum(team, term, to, 0);
  }
};

/// Gives the host's bits: a thread has one bucket, and takes the rows in order.
struct AddToSketch {
  std::byte* sketch = nullptr;
  const std::byte* from = nullptr;
  /// float32 or a half type.
  DType dtype = DType::kFloat32;
  std::size_t count = 0;
  std::uint64_t seed = 0;

  [[nodiscard]] std::size_t tiles() const { return count == 0 ? 0 : kSketchSize / kThreads; }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    team.each([&](unsigned thread) {
      const auto bucket = static_cast<std::uint32_t>(tile * kThreads + thread);
      float sum = load<float>(sketch, bucket);
      for (std::size_t first = 0; first < count; first += kSketchSize) {
        const SketchRow row(seed, first / kSketchSize);
        const std::size_t i = first + (bucket + kSketchSize - row.first_bucket) % kSketchSize;
        if (i >= count) continue;
        const float value = dtype == DType::kFloat32 ? load<float>(from, i)
                                                     : widen(load<std::uint16_t>(from, i), dtype);
        sum += row.sign * sketch_sign(row.first_sign + bucket) * value;
      }
      store(sketch, bucket, sum);
    });
  }
};

}  // namespace gradwire::gpu

// The kernels of the integer codecs. A group is the quads of 16 neighbouring threads in one row.
#pragma once

#include <cmath>

#include "compression/cuda/terms.hpp"

namespace gradwire::gpu {

inline constexpr unsigned kGroupQuads = kScaleGroup / kQuad;
inline constexpr unsigned kTileQuads = kTile / kQuad;
inline constexpr unsigned kTileGroups = kTile / kScaleGroup;

/// Writes one tile of a block.
struct IntegerWriter {
  std::size_t count = 0;
  unsigned bits = 0;
  std::byte* block = nullptr;

  /// `x` has each thread's elements, and zeros beyond the end. Calls keep(thread, what rounding has
  /// left of them), which is NaN throughout a group that is not finite.
  template <class Team, class Keep>
  GRADWIRE_HOST_DEVICE void write(std::size_t tile, Team& team,
                                  typename Team::template Own<Values>& x, Keep keep) const {
    auto* const lows =
        reinterpret_cast<std::byte*>(team.template words<2 * kTileQuads + kTileGroups>());
    std::byte* const highs = lows + kTileQuads * sizeof(float);
    std::byte* const scales = highs + kTileQuads * sizeof(float);
    std::byte* const quads = lows;  // once the scales are known
    team.each([&](unsigned thread) { note_extremes(x[thread], thread, lows, highs); });
    team.each([&](unsigned group) {
      if (group < kTileGroups) store(scales, group, choose_scale(tile, group, lows, highs));
    });
    team.each([&](unsigned thread) {
      GRADWIRE_UNROLL for (unsigned row = 0; row < kRows; ++row) {
        const unsigned quad = row * kThreads + thread;
        store(quads, quad, round_quad(x[thread], row, load<float>(scales, quad / kGroupQuads)));
      }
      keep(thread, x[thread]);
    });
    team.each([&](unsigned thread) { pack(tile, thread, quads); });
  }

 private:
  GRADWIRE_HOST_DEVICE static void note_extremes(const Values& x, unsigned thread, std::byte* lows,
                                                 std::byte* highs) {
    GRADWIRE_UNROLL for (unsigned row = 0; row < kRows; ++row) {
      float low = 0;
      float high = 0;
      GRADWIRE_UNROLL for (unsigned i = 0; i < kQuad; ++i) {
        const float value = x[row * kQuad + i];
        low = fminf(low, value);
        high = fmaxf(high, fabsf(value) <= kLargestRounded ? value : 2 * kLargestRounded);
      }
      store(lows, row * kThreads + thread, low);
      store(highs, row * kThreads + thread, high);
    }
  }

  [[nodiscard]] GRADWIRE_HOST_DEVICE float choose_scale(std::size_t tile, unsigned group,
                                                        const std::byte* lows,
                                                        const std::byte* highs) const {
    float low = 0;
    float high = 0;
    // Each thread starts elsewhere in its group, which spreads them over the memory banks.
    GRADWIRE_UNROLL for (unsigned i = 0; i < kGroupQuads; ++i) {
      const unsigned quad = group * kGroupQuads + (i + group / 2) % kGroupQuads;
      low = fminf(low, load<float>(lows, quad));
      high = fmaxf(high, load<float>(highs, quad));
    }
    const std::uint16_t scale = group_scale(low, high, bits);
    const std::size_t index = tile * kTileGroups + group;
    if (index == 0) set_header(block, {BlockForm::kIntegers, bits});
    if (index * kScaleGroup < count)
      store(block + IntegersLayout(count, bits).scales, index, scale);
    return bfloat16_to_float(scale);
  }

  /// Returns a byte for each level, and leaves in `x` what is not sent.
  GRADWIRE_HOST_DEVICE std::uint32_t round_quad(Values& x, unsigned row, float scale) const {
    const float inverse = inverse_of_scale(scale);
    const auto bottom = std::bit_cast<std::uint32_t>(kRounder - level_bias(bits));
    std::uint32_t bytes = 0;
    GRADWIRE_UNROLL for (unsigned i = 0; i < kQuad; ++i) {
      const float level = level_of(x[row * kQuad + i], inverse, bits);
      bytes |= (std::bit_cast<std::uint32_t>(level + kRounder) - bottom) << (8 * i);
      x[row * kQuad + i] -= level * scale;
    }
    return is_nan(scale) ? 0 : bytes;
  }

  GRADWIRE_HOST_DEVICE void pack(std::size_t tile, unsigned thread, const std::byte* quads) const {
    const unsigned group_words = 2 * bits;
    const auto shift = static_cast<unsigned>(bits / 4 + 2);  // the logarithm of that
    for (unsigned word = thread; word < kTileGroups * group_words; word += kThreads) {
      const unsigned group = word >> shift;
      if ((tile * kTileGroups + group) * kScaleGroup >= count) return;
      std::uint32_t packed = 0;
      unsigned quad = group * kGroupQuads + (word & (group_words - 1));
      for (unsigned low_bit = 0; low_bit < 8; low_bit += bits, quad += group_words) {
        packed |= load<std::uint32_t>(quads, quad) << low_bit;
      }
      store(block + kBlockHeaderBytes, tile * kTileGroups * group_words + word, packed);
    }
  }
};

/// Rounds a run, and updates its residual, in one pass.
struct EncodeIntegers {
  Gradient run;
  unsigned bits = 0;
  std::byte* block = nullptr;

  [[nodiscard]] std::size_t tiles() const { return divide_up(run.count, kTile); }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    typename Team::template Own<Values> x;
    team.each(
        [&](unsigned thread) { x[thread] = Corrected(run, Place(tile, thread, run.count)).x; });
    IntegerWriter{run.count, bits, block}.write(tile, team, x, [&](unsigned thread, Values& left) {
      const Place place(tile, thread, run.count);
      GRADWIRE_UNROLL for (unsigned i = 0; i < kPerThread; ++i) {
        if (!is_nan(left[i])) continue;
        const bool has_history = run.residual.before != nullptr && place.has(i);
        left[i] = has_history ? run.residual.before[place.first + Place::offset(i)] : 0;
      }
      store_values(left, reinterpret_cast<std::byte*>(run.residual.after), DType::kFloat32, place);
    });
  }
};

/// A thread's sums of integer blocks, and zeros beyond the end.
GRADWIRE_HOST_DEVICE Values sum_integers(const Terms& terms, unsigned bits, std::size_t tile,
                                         unsigned thread) {
  const Place place(tile, thread, terms.count);
  const IntegersLayout layout(terms.count, bits);
  const unsigned group_words = 2 * bits;
  const unsigned word = thread & (group_words - 1);
  const unsigned low_bit = (thread % kGroupQuads - word) / 2;
  Values sums{};
  for (std::uint32_t term = 0; term < terms.blocks; ++term) {
    const BlockHeader header = terms.header(term);
    if (header.form != BlockForm::kIntegers || header.number != bits) {
      terms.refuse();
      return {};
    }
    const std::byte* const block = terms.block(term);
    std::array<std::uint32_t, kRows> quads{};
    std::array<std::uint16_t, kRows> scales{};
    GRADWIRE_UNROLL for (unsigned row = 0; row < kRows; ++row) {
      if (!place.has(row * kQuad)) continue;
      const std::size_t group = (place.first + std::size_t{row} * kRow) / kScaleGroup;
      quads[row] = load<std::uint32_t>(block + kBlockHeaderBytes, group * group_words + word);
      scales[row] = load<std::uint16_t>(block + layout.scales, group);
    }
    const auto bottom = std::bit_cast<std::uint32_t>(kRounder);
    GRADWIRE_UNROLL for (unsigned i = 0; i < kPerThread; ++i) {
      const std::uint32_t biased =
          quads[i / kQuad] >> (low_bit + i % kQuad * 8) & ((1U << bits) - 1);
      const float level = std::bit_cast<float>(bottom | biased) - (kRounder + level_bias(bits));
      sums[i] += level * bfloat16_to_float(scales[i / kQuad]);
    }
  }
  if (!place.is_whole()) {
    GRADWIRE_UNROLL for (unsigned i = 0; i < kPerThread; ++i) sums[i] = place.has(i) ? sums[i] : 0;
  }
  return sums;
}

struct SumIntegers {
  Terms terms;
  unsigned bits = 0;
  Result result;

  [[nodiscard]] std::size_t tiles() const { return divide_up(terms.count, kTile); }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    team.each([&](unsigned thread) {
      Values sums = sum_integers(terms, bits, tile, thread);
      finish_values(sums, result.finish);
      store_values(sums, result.data, result.dtype, Place(tile, thread, terms.count));
    });
  }
};

/// Writes the block of a sum, and adds what its rounding leaves to `residual`, if that is set.
struct RoundSum {
  Terms terms;
  unsigned bits = 0;
  std::byte* block = nullptr;
  float* residual = nullptr;

  [[nodiscard]] std::size_t tiles() const { return divide_up(terms.count, kTile); }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    typename Team::template Own<Values> sums;
    team.each([&](unsigned thread) { sums[thread] = sum_integers(terms, bits, tile, thread); });
    const IntegerWriter writer{terms.count, bits, block};
    writer.write(tile, team, sums, [&](unsigned thread, const Values& left) {
      const Place place(tile, thread, terms.count);
      auto* const array = reinterpret_cast<std::byte*>(residual);
      Values kept = load_values(array, DType::kFloat32, place);
      GRADWIRE_UNROLL for (unsigned i = 0; i < kPerThread; ++i) {
        kept[i] += is_nan(left[i]) ? 0 : left[i];
      }
      store_values(kept, array, DType::kFloat32, place);
    });
  }
};

}  // namespace gradwire::gpu

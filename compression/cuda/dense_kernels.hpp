// The kernels of the 2-bit and half codecs, whose blocks have a fixed length.
#pragma once

#include "compression/cuda/terms.hpp"

namespace gradwire::gpu {

/// A plane is read and written in words of this many elements.
inline constexpr unsigned kWordBits = 32;

/// Quantizes a run and updates its residual, in one pass.
struct EncodeTwoBit {
  static constexpr unsigned kTileWords = kTile / kWordBits;
  static_assert(2 * kTileWords == kThreads, "each thread writes one word of one plane");

  Gradient run;
  float threshold = 0;
  std::byte* block = nullptr;

  [[nodiscard]] std::size_t tiles() const { return divide_up(run.count, kTile); }

  /// The low four bits of each byte, side by side.
  static constexpr std::uint32_t join_nibbles(std::uint64_t bytes) {
    bytes &= 0x0f0f0f0f0f0f0f0f;
    bytes = (bytes | bytes >> 4) & 0x00ff00ff00ff00ff;
    bytes = (bytes | bytes >> 8) & 0x0000ffff0000ffff;
    return static_cast<std::uint32_t>(bytes | bytes >> 16);
  }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    // A byte for each quad: its bits of the low plane, and above them those of the high one.
    auto* const quads = reinterpret_cast<std::byte*>(team.template words<kTile / kQuad / 4>());
    team.each([&](unsigned thread) {
      const Place place(tile, thread, run.count);
      Corrected values(run, place);
      GRADWIRE_UNROLL for (unsigned row = 0; row < kRows; ++row) {
        unsigned nibbles = 0;
        GRADWIRE_UNROLL for (unsigned i = 0; i < kQuad; ++i) {
          const TwoBits bits = quantize(values.x[row * kQuad + i], threshold);
          nibbles |= (bits.low ? 1U << i : 0) | (bits.high ? 1U << (kQuad + i) : 0);
          values.send(row * kQuad + i, bits.sent);
        }
        quads[row * kThreads + thread] = static_cast<std::byte>(nibbles);
      }
      values.keep_unsent(run, place);
    });
    team.each([&](unsigned thread) {
      if (tile == 0 && thread == 0) set_header(block, {BlockForm::kPlanes, 1});
      const unsigned plane = thread / kTileWords;
      const std::size_t word = tile * kTileWords + thread % kTileWords;
      if (word * sizeof(std::uint32_t) >= plane_bytes(run.count)) return;
      store(block + kBlockHeaderBytes + plane * plane_bytes(run.count), word,
            join_nibbles(load<std::uint64_t>(quads, thread % kTileWords) >> plane * kQuad));
    });
  }
};

/// Adds 2-bit blocks, and writes the result or, if `merged` is set, the block of their sum. As on
/// the CPU, the planes are added as they are: a thread has a word of each, and so a team two tiles.
struct SumPlanes {
  static constexpr unsigned kTiles = kThreads * kWordBits / kTile;

  Terms terms;
  float threshold = 0;
  Result result;
  std::byte* merged = nullptr;
  std::uint64_t merged_ranks = 0;

  [[nodiscard]] std::size_t tiles() const {
    return divide_up(terms.count, std::size_t{kTiles} * kTile);
  }

  /// Zero if a block is not of planes, or they are of too many ranks.
  [[nodiscard]] GRADWIRE_HOST_DEVICE unsigned planes_of_sum() const {
    std::uint64_t ranks = 0;
    for (std::uint32_t term = 0; term < terms.blocks; ++term) {
      const BlockHeader header = terms.header(term);
      ranks += header.number;
      if (header.form != BlockForm::kPlanes || ranks > kMaxSummedRanks) return 0;
    }
    return static_cast<unsigned>(plane_count(merged != nullptr ? merged_ranks : ranks | 1));
  }

  /// `sum` has this thread's word of each plane, kThreads apart.
  GRADWIRE_HOST_DEVICE void add_up(std::size_t word, unsigned planes, std::uint32_t* sum) const {
    for (unsigned plane = 0; plane < planes; ++plane) sum[plane * kThreads] = 0;
    std::uint32_t not_finite = 0;
    for (std::uint32_t term = 0; term < terms.blocks; ++term) {
      const auto own_planes =
          static_cast<unsigned>(plane_count(header_of(terms.block(term)).number));
      if (own_planes == 0) continue;
      const std::byte* from = terms.block(term) + kBlockHeaderBytes;
      const auto sign =
          load<std::uint32_t>(from + (own_planes - 1) * plane_bytes(terms.count), word);
      std::uint32_t below_sign = 0;
      std::uint32_t carry = 0;
      GRADWIRE_NO_UNROLL for (unsigned plane = 0; plane < planes; ++plane) {
        std::uint32_t bits = sign;
        if (plane + 1 < own_planes) {
          bits = load<std::uint32_t>(from + plane * plane_bytes(terms.count), word);
          below_sign |= bits;
        }
        const std::uint32_t before = sum[plane * kThreads];
        sum[plane * kThreads] = before ^ bits ^ carry;
        carry = (before & bits) | (carry & (before ^ bits));
      }
      not_finite |= sign & ~below_sign;
    }
    if (not_finite == 0) return;
    for (unsigned plane = 0; plane < planes; ++plane) sum[plane * kThreads] &= ~not_finite;
    sum[(planes - 1) * kThreads] |= not_finite;
  }

  /// The values of a thread's elements, from the words that begin with their tile's.
  [[nodiscard]] GRADWIRE_HOST_DEVICE Values dequantized(const std::uint32_t* sums, unsigned planes,
                                                        unsigned thread) const {
    constexpr unsigned kQuadsInWord = kWordBits / kQuad;
    // Each plane's bit comes in at the top, which leaves the sign there and the level above zeros.
    std::array<std::uint32_t, kPerThread> levels{};
    GRADWIRE_NO_UNROLL for (unsigned plane = 0; plane < planes; ++plane) {
      GRADWIRE_UNROLL for (unsigned row = 0; row < kRows; ++row) {
        const std::uint32_t bits =
            sums[plane * kThreads + (row * kThreads + thread) / kQuadsInWord] >>
            thread % kQuadsInWord * kQuad;
        GRADWIRE_UNROLL for (unsigned i = 0; i < kQuad; ++i) {
          levels[row * kQuad + i] = levels[row * kQuad + i] >> 1 | (bits >> i) << 31;
        }
      }
    }
    Values values{};
    GRADWIRE_UNROLL for (unsigned i = 0; i < kPerThread; ++i) {
      const auto level = static_cast<std::int32_t>(levels[i]);
      values[i] = level == INT32_MIN ? std::bit_cast<float>(std::uint32_t{kFloatNanBits})
                                     : static_cast<float>(level >> (32 - planes)) * threshold;
    }
    return values;
  }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t part, Team& team) const {
    const unsigned planes = planes_of_sum();
    if (planes == 0) return team.each([&](unsigned /*thread*/) { terms.refuse(); });
    std::uint32_t* const sums = team.template words<kMaxPlanes * kThreads>();
    team.each([&](unsigned thread) {
      const std::size_t word = part * kThreads + thread;
      if (word * sizeof(std::uint32_t) >= plane_bytes(terms.count)) return;
      add_up(word, planes, sums + thread);
      if (merged == nullptr) return;
      if (word == 0) set_header(merged, {BlockForm::kPlanes, merged_ranks});
      for (unsigned plane = 0; plane < planes; ++plane) {
        store(merged + kBlockHeaderBytes + plane * plane_bytes(terms.count), word,
              sums[plane * kThreads + thread]);
      }
    });
    if (merged != nullptr) return;
    team.each([&](unsigned thread) {
      GRADWIRE_NO_UNROLL for (unsigned tile = 0; tile < kTiles; ++tile) {
        Values values = dequantized(sums + tile * kTile / kWordBits, planes, thread);
        finish_values(values, result.finish);
        store_values(values, result.data, result.dtype,
                     Place(part * kTiles + tile, thread, terms.count));
      }
    });
  }
};

struct EncodeHalves {
  Gradient run;
  DType half_type = DType::kFloat16;
  std::byte* block = nullptr;

  [[nodiscard]] std::size_t tiles() const { return divide_up(run.count, kTile); }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    team.each([&](unsigned thread) {
      const Place place(tile, thread, run.count);
      if (place.first == 0) set_header(block, {BlockForm::kHalves});
      Values values = load_values(run.data, run.dtype, place);
      GRADWIRE_UNROLL for (float& value : values) value *= run.prescale;
      store_values(values, block + kBlockHeaderBytes, half_type, place);
    });
  }
};

/// Adds half blocks in float32, and rounds once. If `concluded` is set, the result lies within that
/// block, and is of the half type.
struct SumHalves {
  Terms terms;
  DType half_type = DType::kFloat16;
  Result result;
  std::byte* concluded = nullptr;

  [[nodiscard]] std::size_t tiles() const { return divide_up(terms.count, kTile); }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    team.each([&](unsigned thread) {
      const Place place(tile, thread, terms.count);
      if (place.first == 0 && concluded != nullptr) {
        set_header(concluded, {BlockForm::kFinishedHalves});
      }
      Values sums{};
      GRADWIRE_UNROLL for (float& sum : sums) sum = -0.0F;
      bool is_finished = false;
      for (std::uint32_t term = 0; term < terms.blocks; ++term) {
        const BlockForm form = terms.header(term).form;
        is_finished = form == BlockForm::kFinishedHalves && terms.blocks == 1;
        if (!is_finished && form != BlockForm::kHalves && form != BlockForm::kFloats) {
          return terms.refuse();
        }
        const DType dtype = form == BlockForm::kFloats ? DType::kFloat32 : half_type;
        const Values values = load_values(terms.block(term) + kBlockHeaderBytes, dtype, place);
        GRADWIRE_UNROLL for (unsigned i = 0; i < kPerThread; ++i) sums[i] += values[i];
      }
      if (!is_finished) finish_values(sums, result.finish);
      if (!is_finished && result.dtype != half_type) {
        GRADWIRE_UNROLL for (float& sum : sums) sum = widen(narrow(sum, half_type), half_type);
      }
      store_values(sums, result.data, result.dtype, place);
    });
  }
};

}  // namespace gradwire::gpu

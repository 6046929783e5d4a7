// The kernels of the threshold and top-k codecs.
//
// Where an entry lies in its block depends on all before it. So Pick, the one pass over the tensor,
// leaves each tile's entries in scratch; PlaceEntries sums their numbers; WriteEntries moves them.
#pragma once

#include "compression/cuda/select_kernels.hpp"
#include "compression/cuda/terms.hpp"

namespace gradwire::gpu {

inline constexpr std::size_t kTilesPerSegment = kSegmentElements / kTile;

/// The scratch of a run.
struct Picked {
  struct Tile {
    std::array<float, kTile> values;
    std::array<std::uint16_t, kTile> positions;
  };

  std::size_t count = 0;
  Tile* tiles = nullptr;
  /// Each tile's number of entries.
  std::uint32_t* counts = nullptr;
  /// For each segment, the number of entries in it and before it.
  std::uint64_t* ends = nullptr;

  [[nodiscard]] constexpr std::size_t tile_count() const { return divide_up(count, kTile); }
  [[nodiscard]] constexpr std::size_t segments() const {
    return divide_up(count, kSegmentElements);
  }
  [[nodiscard]] constexpr std::uint64_t entries() const { return ends[segments() - 1]; }

  /// The entries of a segment's first few tiles.
  [[nodiscard]] GRADWIRE_HOST_DEVICE std::uint32_t entries_in(std::size_t segment,
                                                              std::size_t few) const {
    const std::size_t first = segment * kTilesPerSegment;
    const std::size_t end = lesser(few, tile_count() - first);
    std::uint32_t sum = 0;
    GRADWIRE_UNROLL for (unsigned i = 0; i < kTilesPerSegment; ++i) {
      if (i < end) sum += counts[first + i];
    }
    return sum;
  }
};

struct Pick {
  Gradient run;
  /// Of the run in its tensor.
  std::size_t offset = 0;
  std::uint32_t least_magnitude = kLeastNonzeroMagnitude;
  /// For top-k.
  const Selection* selection = nullptr;
  Picked picked;

  [[nodiscard]] std::size_t tiles() const { return picked.tile_count(); }

  static constexpr unsigned bits_in_nibble(unsigned bits) {
    return static_cast<unsigned>(0x4332322132212110 >> (bits & 15) * 4 & 15);
  }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    const std::uint64_t least_key = selection == nullptr ? 0 : selection->least_key;
    const auto last_tied_index = static_cast<std::int64_t>(~least_key & (kMaxSelectedFrom - 1));
    const auto tied_magnitude = static_cast<std::uint32_t>(least_key >> kIndexBits);
    typename Team::template Own<Values> x{};
    // A bit for each element.
    typename Team::template Own<unsigned> sends{};
    // The entries of each row are counted in 16 bits of their own, so one scan places them all.
    typename Team::template Own<std::uint64_t> before{};
    team.each([&](unsigned thread) {
      const Place place(tile, thread, run.count);
      // Those that tie with the least key are sent up to this offset from the thread's first.
      const std::int64_t ahead = last_tied_index - static_cast<std::int64_t>(offset + place.first);
      const int last_tied = ahead < 0 ? -1 : static_cast<int>(lesser(ahead, kTile));
      Corrected values(run, place);
      x[thread] = values.x;
      GRADWIRE_UNROLL for (unsigned i = 0; i < kPerThread; ++i) {
        const std::uint32_t magnitude = magnitude_bits(values.x[i]);
        const std::uint32_t least_chosen =
            tied_magnitude + (static_cast<int>(Place::offset(i)) > last_tied ? 1 : 0);
        const bool is_sent =
            !is_finite(values.x[i]) || (magnitude >= least_magnitude && magnitude >= least_chosen);
        values.send(i, is_sent ? values.x[i] : 0);
        sends[thread] |= is_sent ? 1U << i : 0;
      }
      values.keep_unsent(run, place);
      GRADWIRE_UNROLL for (unsigned row = 0; row < kRows; ++row) {
        before[thread] |= std::uint64_t{bits_in_nibble(sends[thread] >> row * kQuad)} << 16 * row;
      }
    });
    // Multiplying adds each row's total to those of the rows after it.
    const std::uint64_t row_ends = team.exclusive_sum(before) * 0x0001000100010001;
    team.each([&](unsigned thread) {
      if (thread == 0) picked.counts[tile] = static_cast<std::uint32_t>(row_ends >> 48);
      const std::uint64_t starts = before[thread] + (row_ends << 16);
      Picked::Tile& to = picked.tiles[tile];
      unsigned entry = 0;
      GRADWIRE_UNROLL for (unsigned i = 0; i < kPerThread; ++i) {
        if (i % kQuad == 0) entry = static_cast<std::uint16_t>(starts >> 16 * (i / kQuad));
        if ((sends[thread] >> i & 1) == 0) continue;
        to.values[entry] = x[thread][i];
        to.positions[entry++] = static_cast<std::uint16_t>(thread * kQuad + Place::offset(i));
      }
    });
  }
};

struct PlaceEntries {
  Picked picked;
  std::byte* block = nullptr;
  /// Receives the block's length, unless null.
  std::uint64_t* length = nullptr;

  [[nodiscard]] static std::size_t tiles() { return 1; }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t /*tile*/, Team& team) const {
    const std::size_t share = divide_up(picked.segments(), kThreads);
    const auto end_of = [&](std::size_t thread) {
      return lesser((thread + 1) * share, picked.segments());
    };
    typename Team::template Own<std::uint64_t> before{};
    team.each([&](unsigned thread) {
      for (std::size_t segment = thread * share; segment < end_of(thread); ++segment) {
        picked.ends[segment] = before[thread] += picked.entries_in(segment, kTilesPerSegment);
      }
    });
    const std::uint64_t entries = team.exclusive_sum(before);
    team.each([&](unsigned thread) {
      for (std::size_t segment = thread * share; segment < end_of(thread); ++segment) {
        picked.ends[segment] += before[thread];
      }
      if (thread != 0) return;
      const BlockForm form = sparse_form(picked.count, entries);
      const BlockHeader header{form, form == BlockForm::kEntries ? entries : 0};
      set_header(block, header);
      if (length != nullptr) *length = block_bytes(header, picked.count);
    });
  }
};

/// A team moves a segment's entries, with a few threads for each of its tiles.
struct WriteEntries {
  static constexpr unsigned kThreadsPerTile = kThreads / kTilesPerSegment;

  Picked picked;
  std::byte* block = nullptr;

  [[nodiscard]] std::size_t tiles() const { return picked.segments(); }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t segment, Team& team) const {
    const bool is_dense = sparse_form(picked.count, picked.entries()) == BlockForm::kFloats;
    const EntriesLayout layout(picked.count, picked.entries());
    std::byte* const dense = block + kBlockHeaderBytes;
    team.each([&](unsigned thread) {
      GRADWIRE_NO_UNROLL for (unsigned i = 0; i < kTilesPerSegment && is_dense; ++i) {
        store_values({}, dense, DType::kFloat32,
                     Place(segment * kTilesPerSegment + i, thread, picked.count));
      }
      if (thread == 0 && !is_dense) {
        store(block + layout.ends, segment, static_cast<std::uint32_t>(picked.ends[segment]));
      }
    });
    team.each([&](unsigned thread) {
      const unsigned within = thread / kThreadsPerTile;
      const std::size_t tile = segment * kTilesPerSegment + within;
      if (tile >= picked.tile_count()) return;
      const std::uint64_t first =
          (segment == 0 ? 0 : picked.ends[segment - 1]) + picked.entries_in(segment, within);
      const std::uint32_t entries = picked.counts[tile];
      for (unsigned i = thread % kThreadsPerTile; i < entries; i += kThreadsPerTile) {
        const float value = canonical_nan(picked.tiles[tile].values[i]);
        const unsigned position = picked.tiles[tile].positions[i];
        if (is_dense) {
          store(dense, tile * kTile + position, value);
        } else {
          store(block + layout.values, first + i, value);
          store(block + layout.positions, first + i,
                static_cast<std::uint16_t>(within * kTile + position));
        }
      }
    });
  }
};

/// Adds sparse blocks left to right, a part of two tiles at a time in shared memory.
struct SumSparse {
  static constexpr unsigned kTiles = 2;
  static constexpr unsigned kPart = kTiles * kTile;
  static constexpr unsigned kPartsPerSegment = kSegmentElements / kPart;

  Terms terms;
  Result result;

  [[nodiscard]] std::size_t tiles() const { return divide_up(terms.count, kPart); }

  GRADWIRE_HOST_DEVICE static void add(std::uint32_t& sum, float value) {
    sum = std::bit_cast<std::uint32_t>(std::bit_cast<float>(sum) + value);
  }

  // Looking at all of a segment's positions at once is quicker than a search, whose reads would
  // wait for each other. Every entry is some part's, and so gets checked.
  GRADWIRE_HOST_DEVICE void add_entries(const std::byte* block, std::uint64_t entries,
                                        std::size_t part, unsigned thread,
                                        std::uint32_t* sums) const {
    const EntriesLayout layout(terms.count, entries);
    const std::size_t segment = part / kPartsPerSegment;
    const std::uint32_t begin =
        segment == 0 ? 0 : load<std::uint32_t>(block + layout.ends, segment - 1);
    const auto end = load<std::uint32_t>(block + layout.ends, segment);
    if (begin > end || end > entries || end - begin > kSegmentElements ||
        (segment + 1 == layout.segments && end != entries)) {
      return terms.refuse();
    }
    const auto start = static_cast<unsigned>(part % kPartsPerSegment * kPart);
    const auto elements = static_cast<unsigned>(lesser(kPart, terms.count - part * kPart));
    const bool is_last = part * kPart + elements == terms.count;
    const std::byte* const positions = block + layout.positions + begin * sizeof(std::uint16_t);
    const std::byte* const values = block + layout.values + begin * sizeof(float);
    for (unsigned entry = thread; entry < end - begin; entry += kThreads) {
      const unsigned position = load<std::uint16_t>(positions, entry);
      const auto value = load<float>(values, entry);
      if (position < start || (position >= start + kPart && !is_last)) continue;
      if (position - start >= elements ||
          (entry > 0 && load<std::uint16_t>(positions, entry - 1) >= position)) {
        return terms.refuse();
      }
      add(sums[position - start], value);
    }
  }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t part, Team& team) const {
    std::uint32_t* const sums = team.template words<kPart>();
    auto* const as_floats = reinterpret_cast<std::byte*>(sums);
    team.each([&](unsigned thread) {
      GRADWIRE_UNROLL for (unsigned quad = 0; quad < kPart / kQuad; quad += kThreads) {
        store(as_floats, quad + thread, FloatQuad{});
      }
    });
    for (std::uint32_t term = 0; term < terms.blocks; ++term) {
      const BlockHeader header = terms.header(term);
      team.each([&](unsigned thread) {
        if (header.form == BlockForm::kEntries) {
          return add_entries(terms.block(term), header.number, part, thread, sums);
        }
        if (header.form != BlockForm::kFloats) return terms.refuse();
        for (unsigned i = thread; i < kPart && part * kPart + i < terms.count; i += kThreads) {
          add(sums[i], load<float>(terms.block(term) + kBlockHeaderBytes, part * kPart + i));
        }
      });
    }
    team.each([&](unsigned thread) {
      GRADWIRE_NO_UNROLL for (unsigned tile = 0; tile < kTiles; ++tile) {
        Values values{};
        GRADWIRE_UNROLL for (unsigned i = 0; i < kPerThread; ++i) {
          values[i] = load<FloatQuad>(as_floats, (tile * kRows + i / kQuad) * kThreads + thread)
                          .values[i % kQuad];
        }
        finish_values(values, result.finish);
        store_values(values, result.data, result.dtype,
                     Place(part * kTiles + tile, thread, terms.count));
      }
    });
  }
};

}  // namespace gradwire::gpu

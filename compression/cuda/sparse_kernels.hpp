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
  /// Each tile's number of entries, which PlaceEntries turns into the number in it and before it.
  std::uint64_t* ends = nullptr;

  [[nodiscard]] constexpr std::size_t tile_count() const { return divide_up(count, kTile); }
  [[nodiscard]] constexpr std::uint64_t entries() const { return ends[tile_count() - 1]; }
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

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    const std::uint64_t least_key = selection == nullptr ? 0 : selection->least_key;
    typename Team::template Own<Octet> sent{};
    typename Team::template Own<std::uint32_t> before{};
    team.each([&](unsigned thread) {
      const Place place(tile, thread, run.count);
      Corrected values(run, place);
      GRADWIRE_UNROLL for (unsigned i = 0; i < kOctet; ++i) {
        const float x = values.x[i];
        const bool sends = !is_finite(x) || (magnitude_bits(x) >= least_magnitude &&
                                             key_of(x, offset + place.first + i) >= least_key);
        sent[thread][i] = sends ? x : 0;
        before[thread] += sends ? 1 : 0;
      }
      values.keep_unsent(run, place, sent[thread]);
    });
    const std::uint32_t entries = team.exclusive_sum(before);
    team.each([&](unsigned thread) {
      if (thread == 0) picked.ends[tile] = entries;
      std::uint32_t entry = before[thread];
      GRADWIRE_UNROLL for (unsigned i = 0; i < kOctet; ++i) {
        if (magnitude_bits(sent[thread][i]) == 0) continue;
        picked.tiles[tile].values[entry] = canonical_nan(sent[thread][i]);
        picked.tiles[tile].positions[entry++] = static_cast<std::uint16_t>(thread * kOctet + i);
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
    std::uint64_t entries = 0;
    for (std::size_t round = 0; round * kTile < picked.tile_count(); ++round) {
      typename Team::template Own<std::uint64_t> before{};
      team.each([&](unsigned thread) {
        const Place place(round, thread, picked.tile_count());
        for (unsigned i = 0; i < place.count; ++i) before[thread] += picked.ends[place.first + i];
      });
      const std::uint64_t added = team.exclusive_sum(before);
      team.each([&](unsigned thread) {
        const Place place(round, thread, picked.tile_count());
        std::uint64_t end = entries + before[thread];
        for (unsigned i = 0; i < place.count; ++i) {
          end += picked.ends[place.first + i];
          picked.ends[place.first + i] = end;
        }
      });
      entries += added;
    }
    team.each([&](unsigned thread) {
      if (thread != 0) return;
      const BlockForm form = sparse_form(picked.count, entries);
      const BlockHeader header{form, form == BlockForm::kEntries ? entries : 0};
      set_header(block, header);
      if (length != nullptr) *length = block_bytes(header, picked.count);
    });
  }
};

struct WriteEntries {
  Picked picked;
  std::byte* block = nullptr;

  [[nodiscard]] std::size_t tiles() const { return picked.tile_count(); }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    const std::uint64_t first = tile == 0 ? 0 : picked.ends[tile - 1];
    const auto entries = static_cast<unsigned>(picked.ends[tile] - first);
    const Picked::Tile& from = picked.tiles[tile];
    if (sparse_form(picked.count, picked.entries()) == BlockForm::kFloats) {
      std::byte* const dense = block + kBlockHeaderBytes;
      team.each([&](unsigned thread) {
        store_octet({}, dense, DType::kFloat32, Place(tile, thread, picked.count));
      });
      team.each([&](unsigned thread) {
        for (unsigned i = thread; i < entries; i += kThreads) {
          store(dense, tile * kTile + from.positions[i], from.values[i]);
        }
      });
      return;
    }
    const EntriesLayout layout(picked.count, picked.entries());
    team.each([&](unsigned thread) {
      if (thread == 0 && ((tile + 1) % kTilesPerSegment == 0 || tile + 1 == picked.tile_count())) {
        store(block + layout.ends, tile / kTilesPerSegment,
              static_cast<std::uint32_t>(picked.ends[tile]));
      }
      for (unsigned i = thread; i < entries; i += kThreads) {
        store(block + layout.values, first + i, from.values[i]);
        store(block + layout.positions, first + i,
              static_cast<std::uint16_t>(tile % kTilesPerSegment * kTile + from.positions[i]));
      }
    });
  }
};

/// Adds sparse blocks left to right, a tile at a time in shared memory.
struct SumSparse {
  Terms terms;
  Result result;

  [[nodiscard]] std::size_t tiles() const { return divide_up(terms.count, kTile); }

  /// The first of entries [begin, end) at `position` or beyond.
  GRADWIRE_HOST_DEVICE static std::size_t first_from(const std::byte* positions, std::size_t begin,
                                                     std::size_t end, std::size_t position) {
    while (begin < end) {
      const std::size_t middle = (begin + end) / 2;
      if (load<std::uint16_t>(positions, middle) < position) {
        begin = middle + 1;
      } else {
        end = middle;
      }
    }
    return begin;
  }

  GRADWIRE_HOST_DEVICE static void add(std::uint32_t& sum, float value) {
    sum = std::bit_cast<std::uint32_t>(std::bit_cast<float>(sum) + value);
  }

  GRADWIRE_HOST_DEVICE void add_entries(const std::byte* block, std::uint64_t entries,
                                        std::size_t tile, unsigned thread,
                                        std::uint32_t* sums) const {
    const EntriesLayout layout(terms.count, entries);
    const std::size_t segment = tile / kTilesPerSegment;
    const std::byte* const positions = block + layout.positions;
    const std::size_t begin =
        segment == 0 ? 0 : load<std::uint32_t>(block + layout.ends, segment - 1);
    const std::size_t end = load<std::uint32_t>(block + layout.ends, segment);
    if (begin > end || end > entries || (segment + 1 == layout.segments && end != entries)) {
      return terms.refuse();
    }
    // The tiles of a segment share its entries out with no gap, so each entry gets checked.
    const std::size_t start = tile % kTilesPerSegment * kTile;
    const std::size_t elements = lesser(kTile, terms.count - tile * kTile);
    const bool is_last = tile * kTile + elements == terms.count;
    const std::size_t from = first_from(positions, begin, end, start);
    const std::size_t to = is_last ? end : first_from(positions, begin, end, start + kTile);
    for (std::size_t entry = from + thread; entry < to; entry += kThreads) {
      const std::size_t position = load<std::uint16_t>(positions, entry);
      if (position - start >= elements ||
          (entry > begin && load<std::uint16_t>(positions, entry - 1) >= position)) {
        return terms.refuse();
      }
      add(sums[position - start], load<float>(block + layout.values, entry));
    }
  }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    std::uint32_t* const sums = team.words();
    team.each([&](unsigned thread) {
      for (unsigned i = thread; i < kTile; i += kThreads) sums[i] = 0;
    });
    for (std::uint32_t term = 0; term < terms.blocks; ++term) {
      const BlockHeader header = terms.header(term);
      team.each([&](unsigned thread) {
        if (header.form == BlockForm::kEntries) {
          return add_entries(terms.block(term), header.number, tile, thread, sums);
        }
        if (header.form != BlockForm::kFloats) return terms.refuse();
        for (unsigned i = thread; i < kTile && tile * kTile + i < terms.count; i += kThreads) {
          add(sums[i], load<float>(terms.block(term) + kBlockHeaderBytes, tile * kTile + i));
        }
      });
    }
    team.each([&](unsigned thread) {
      Octet values{};
      GRADWIRE_UNROLL for (unsigned i = 0; i < kOctet; ++i) {
        values[i] = std::bit_cast<float>(sums[thread * kOctet + i]);
      }
      finish_octet(values, result.finish);
      store_octet(values, result.data, result.dtype, Place(tile, thread, terms.count));
    });
  }
};

}  // namespace gradwire::gpu

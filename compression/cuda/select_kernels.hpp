// Top-k's radix selection. An element's key is its magnitude above its inverted index, so no two
// are equal, and the top k are exactly those from the k-th largest key up.
//
// That key is found 11 bits at a time. A sample suggests a floor that it lies above. The first pass
// reads the tensor and lists the few keys above that floor, and the others read only the list. If
// the floor was too high, or the list too long, the second pass reads the tensor and lists anew.
#pragma once

#include "compression/cuda/values.hpp"

namespace gradwire::gpu {

inline constexpr unsigned kIndexBits = 33;
inline constexpr std::uint64_t kMaxSelectedFrom = std::uint64_t{1} << kIndexBits;
inline constexpr unsigned kDigitBits = 11;
inline constexpr unsigned kDigits = 6;
inline constexpr unsigned kBins = 1U << kDigitBits;
inline constexpr unsigned kBinsPerThread = kBins / kThreads;

constexpr std::uint64_t least_key_of(std::uint32_t magnitude) {
  return std::uint64_t{magnitude} << kIndexBits;
}

constexpr std::uint64_t key_of(float x, std::uint64_t index) {
  return least_key_of(magnitude_bits(x)) | (~index & (kMaxSelectedFrom - 1));
}

constexpr unsigned shift_of(unsigned digit) {
  return digit + 1 == kDigits ? 0 : 64 - kDigitBits * (digit + 1);
}

/// The first digit of the key of x.
constexpr std::uint32_t first_digit_of(float x) { return magnitude_bits(x) >> (31 - kDigitBits); }

struct Selection {
  /// The digits found so far, above zeros. In the end, the least key that is sent.
  std::uint64_t least_key;
  /// How many are wanted of the keys that begin with those digits. Zero once all of them are.
  std::uint64_t wanted;
  /// The first pass lists the keys from this first digit up.
  std::uint32_t floor;
  std::array<std::uint64_t, kBins> bins;
};

/// Calls found(bin, above, through) for the bin that holds the `wanted`-th key from the top, with
/// the keys above it, and those including its own.
template <class Team, class Count, class Found>
GRADWIRE_HOST_DEVICE void find_bin(Team& team, const Count* bins, std::uint64_t wanted,
                                   Found found) {
  const auto bin_of = [](unsigned thread, unsigned i) {
    return kBins - 1 - thread * kBinsPerThread - i;
  };
  typename Team::template Own<std::uint64_t> above{};
  team.each([&](unsigned thread) {
    for (unsigned i = 0; i < kBinsPerThread; ++i) above[thread] += bins[bin_of(thread, i)];
  });
  team.exclusive_sum(above);
  team.each([&](unsigned thread) {
    for (unsigned i = 0; i < kBinsPerThread; ++i) {
      const std::uint64_t through = above[thread] + bins[bin_of(thread, i)];
      if (above[thread] < wanted && wanted <= through) {
        found(bin_of(thread, i), above[thread], through);
      }
      above[thread] = through;
    }
  });
}

struct StartSelection {
  static constexpr unsigned kSampledTiles = 2;

  Gradient gradient;
  Selection* selection = nullptr;
  std::uint64_t k = 0;

  [[nodiscard]] static std::size_t tiles() { return 1; }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t /*tile*/, Team& team) const {
    std::uint32_t* const bins = team.template words<kBins>();
    team.each([&](unsigned thread) {
      for (unsigned bin = thread; bin < kBins; bin += kThreads)
        selection->bins[bin] = bins[bin] = 0;
      if (thread != 0) return;
      selection->least_key = selection->floor = 0;
      selection->wanted = k;
    });
    // Each thread takes its elements from a tile of its own, so the sample spans the tensor.
    const std::size_t whole_tiles = gradient.count / kTile;
    if (whole_tiles == 0) return;
    team.each([&](unsigned thread) {
      GRADWIRE_NO_UNROLL for (std::size_t turn = 0; turn < kSampledTiles; ++turn) {
        const std::size_t tile =
            (turn * kThreads + thread) * whole_tiles / kSampledTiles / kThreads;
        const Corrected values(gradient, Place(tile, thread, gradient.count));
        GRADWIRE_UNROLL for (const float x : values.x) Team::add(bins + first_digit_of(x), 1U);
      }
    });
    const std::uint64_t expected = k * kSampledTiles * kTile / gradient.count;
    find_bin(team, bins, expected + expected / 2 + 16,
             [&](unsigned bin, std::uint64_t, std::uint64_t) { selection->floor = bin; });
  }
};

/// Keys of one stretch of the tensor. If they fit, and the k-th key's first digit is `floor` or
/// more, they include all that share that digit.
struct Candidates {
  static constexpr std::size_t kStretchTiles = 16;
  static constexpr std::uint32_t kCapacity = kTile;

  std::uint32_t count;
  std::uint32_t floor;
  std::array<std::uint64_t, kCapacity> keys;
};

/// In place of a floor.
inline constexpr std::uint32_t kKeepList = kBins;

/// What the passes share. A team counts one stretch's keys in shared memory.
struct Pass {
  Gradient gradient;
  Selection* selection = nullptr;
  Candidates* candidates = nullptr;

  [[nodiscard]] std::size_t tiles() const {
    return divide_up(gradient.count, Candidates::kStretchTiles * kTile);
  }

  /// Calls use(x, index) for a thread's elements of a stretch.
  template <class Use>
  GRADWIRE_HOST_DEVICE void read(std::size_t stretch, unsigned thread, Use use) const {
    GRADWIRE_NO_UNROLL for (unsigned tile = 0; tile < Candidates::kStretchTiles; ++tile) {
      const Place place(stretch * Candidates::kStretchTiles + tile, thread, gradient.count);
      if (place.reach == 0) return;
      const Corrected values(gradient, place);
      GRADWIRE_UNROLL for (unsigned i = 0; i < kPerThread; ++i) {
        if (place.has(i)) use(values.x[i], place.first + Place::offset(i));
      }
    }
  }

  /// Runs visit(thread, bins, enlist) on every thread. With a `floor`, it makes a new list.
  template <class Team, class Visit>
  GRADWIRE_HOST_DEVICE void count(std::size_t stretch, Team& team, std::uint32_t floor,
                                  Visit visit) const {
    std::uint32_t* const bins = team.template words<kBins + 1>();
    std::uint32_t* const listed = bins + kBins;
    team.each([&](unsigned thread) {
      for (unsigned word = thread; word <= kBins; word += kThreads) bins[word] = 0;
    });
    team.each([&](unsigned thread) {
      visit(thread, bins, [&](std::uint64_t key) {
        const std::uint32_t place = Team::add(listed, 1U);
        if (place < Candidates::kCapacity) candidates[stretch].keys[place] = key;
      });
    });
    team.each([&](unsigned thread) {
      if (thread == 0 && floor != kKeepList) {
        candidates[stretch].count = *listed;
        candidates[stretch].floor = floor;
      }
      for (unsigned bin = thread; bin < kBins; bin += kThreads) {
        if (bins[bin] != 0) Team::add(&selection->bins[bin], std::uint64_t{bins[bin]});
      }
    });
  }
};

/// Counts all keys by their first digit, and lists those from the floor up.
struct CountFirstDigits {
  Pass pass;

  [[nodiscard]] std::size_t tiles() const { return pass.tiles(); }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t stretch, Team& team) const {
    const std::uint32_t floor = pass.selection->floor;
    pass.count(stretch, team, floor, [&](unsigned thread, std::uint32_t* bins, auto enlist) {
      pass.read(stretch, thread, [&](float x, std::size_t index) {
        Team::add(bins + first_digit_of(x), 1U);
        if (first_digit_of(x) >= floor) enlist(key_of(x, index));
      });
    });
  }
};

/// Counts, by a later digit, the keys that begin with the digits found so far.
struct CountDigits {
  Pass pass;
  unsigned digit = 1;

  [[nodiscard]] std::size_t tiles() const { return pass.tiles(); }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t stretch, Team& team) const {
    if (pass.selection->wanted == 0) return;
    const std::uint64_t found = pass.selection->least_key;
    const auto first_digit = static_cast<std::uint32_t>(found >> shift_of(0));
    const Candidates& list = pass.candidates[stretch];
    const bool has_list = list.count <= Candidates::kCapacity && list.floor <= first_digit;
    const std::uint32_t floor = !has_list && digit == 1 ? first_digit : kKeepList;
    pass.count(stretch, team, floor, [&](unsigned thread, std::uint32_t* bins, auto enlist) {
      const auto tally = [&](std::uint64_t key) {
        if ((key ^ found) >> shift_of(digit - 1) != 0) return;
        Team::add(bins + (key >> shift_of(digit)) % kBins, 1U);
        if (floor != kKeepList) enlist(key);
      };
      if (has_list) {
        for (unsigned i = thread; i < list.count; i += kThreads) tally(list.keys[i]);
      } else {
        pass.read(stretch, thread, [&](float x, std::size_t index) { tally(key_of(x, index)); });
      }
    });
  }
};

/// Finds the bin that holds the k-th key, and empties the bins for the next pass.
struct ChooseDigit {
  Selection* selection = nullptr;
  unsigned digit = 0;

  [[nodiscard]] static std::size_t tiles() { return 1; }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t /*tile*/, Team& team) const {
    const std::uint64_t wanted = selection->wanted;
    if (wanted == 0) return;
    find_bin(team, selection->bins.data(), wanted,
             [&](unsigned bin, std::uint64_t above, std::uint64_t through) {
               selection->least_key |= std::uint64_t{bin} << shift_of(digit);
               selection->wanted = wanted == through ? 0 : wanted - above;
             });
    team.each([&](unsigned thread) {
      for (unsigned bin = thread; bin < kBins; bin += kThreads) selection->bins[bin] = 0;
    });
  }
};

}  // namespace gradwire::gpu

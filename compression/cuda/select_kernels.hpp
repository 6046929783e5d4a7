// Top-k's radix selection. An element's key is its magnitude above its inverted index, so no two
// are equal, and the top k are exactly those from the k-th largest key up.
//
// That key is found 11 bits at a time. The first pass reads the tensor. The second reads it again,
// and lists the few elements that are still in question; the others read only that list.
#pragma once

#include "compression/cuda/octet.hpp"

namespace gradwire::gpu {

inline constexpr unsigned kIndexBits = 33;
inline constexpr std::uint64_t kMaxSelectedFrom = std::uint64_t{1} << kIndexBits;
inline constexpr unsigned kDigitBits = 11;
inline constexpr unsigned kDigits = 6;
inline constexpr unsigned kBins = 1U << kDigitBits;
static_assert(kBins == kTile, "a thread looks after an octet of bins");

constexpr std::uint64_t least_key_of(std::uint32_t magnitude) {
  return std::uint64_t{magnitude} << kIndexBits;
}

constexpr std::uint64_t key_of(float x, std::uint64_t index) {
  return least_key_of(magnitude_bits(x)) | (~index & (kMaxSelectedFrom - 1));
}

constexpr unsigned shift_of(unsigned digit) {
  return digit + 1 == kDigits ? 0 : 64 - kDigitBits * (digit + 1);
}

struct Selection {
  /// The digits found so far, above zeros. In the end, the least key that is sent.
  std::uint64_t least_key;
  /// How many are wanted of the keys that begin with those digits. Zero once all of them are.
  std::uint64_t wanted;
  std::array<std::uint64_t, kBins> bins;
};

struct StartSelection {
  Selection* selection = nullptr;
  std::uint64_t k = 0;

  [[nodiscard]] static std::size_t tiles() { return 1; }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t /*tile*/, Team& team) const {
    team.each([&](unsigned thread) {
      for (unsigned bin = thread; bin < kBins; bin += kThreads) selection->bins[bin] = 0;
      if (thread != 0) return;
      selection->least_key = 0;
      selection->wanted = k;
    });
  }
};

/// The keys of one stretch of the tensor that share the first digit of the k-th. If they are more
/// than fit, later passes read the stretch itself.
struct Candidates {
  static constexpr std::size_t kStretchTiles = 16;
  static constexpr std::uint32_t kCapacity = kTile;

  std::uint64_t count;
  std::array<std::uint64_t, kCapacity> keys;
};

/// Counts, by their next digit, the keys that begin with the digits found so far.
struct CountDigits {
  Gradient gradient;
  Selection* selection = nullptr;
  Candidates* candidates = nullptr;
  unsigned digit = 0;

  [[nodiscard]] std::size_t tiles() const {
    return divide_up(gradient.count, Candidates::kStretchTiles * kTile);
  }

  template <class Use>
  GRADWIRE_HOST_DEVICE void for_each_key(std::size_t stretch, unsigned thread, Use use) const {
    const Candidates& listed = candidates[stretch];
    if (digit > 1 && listed.count <= Candidates::kCapacity) {
      for (unsigned i = thread; i < listed.count; i += kThreads) use(listed.keys[i]);
      return;
    }
    for (std::size_t tile = 0; tile < Candidates::kStretchTiles; ++tile) {
      const Place place(stretch * Candidates::kStretchTiles + tile, thread, gradient.count);
      const Corrected values(gradient, place);
      GRADWIRE_UNROLL for (unsigned i = 0; i < kOctet; ++i) {
        if (i < place.count) use(key_of(values.x[i], place.first + i));
      }
    }
  }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t stretch, Team& team) const {
    if (selection->wanted == 0) return;
    const std::uint64_t found = selection->least_key;
    const std::uint64_t mask = digit == 0 ? 0 : ~std::uint64_t{0} << shift_of(digit - 1);
    std::uint32_t* const bins = team.words();
    std::uint32_t* const listed = bins + kBins;
    team.each([&](unsigned thread) {
      for (unsigned word = thread; word < kSharedWords; word += kThreads) bins[word] = 0;
    });
    team.each([&](unsigned thread) {
      for_each_key(stretch, thread, [&](std::uint64_t key) {
        if ((key & mask) != found) return;
        Team::add(bins + (key >> shift_of(digit)) % kBins, 1U);
        if (digit != 1) return;
        const std::uint32_t place = Team::add(listed, 1U);
        if (place < Candidates::kCapacity) candidates[stretch].keys[place] = key;
      });
    });
    team.each([&](unsigned thread) {
      if (thread == 0 && digit == 1) candidates[stretch].count = *listed;
      for (unsigned bin = thread; bin < kBins; bin += kThreads) {
        if (bins[bin] != 0) Team::add(&selection->bins[bin], std::uint64_t{bins[bin]});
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
    const auto bin_of = [](unsigned thread, unsigned i) { return kBins - 1 - thread * kOctet - i; };
    typename Team::template Own<std::uint64_t> above{};
    team.each([&](unsigned thread) {
      for (unsigned i = 0; i < kOctet; ++i) above[thread] += selection->bins[bin_of(thread, i)];
    });
    team.exclusive_sum(above);
    team.each([&](unsigned thread) {
      for (unsigned i = 0; i < kOctet; ++i) {
        const unsigned bin = bin_of(thread, i);
        const std::uint64_t through = above[thread] + selection->bins[bin];
        if (above[thread] < wanted && wanted <= through) {
          selection->least_key |= std::uint64_t{bin} << shift_of(digit);
          selection->wanted = wanted == through ? 0 : wanted - above[thread];
        }
        above[thread] = through;
        selection->bins[bin] = 0;
      }
    });
  }
};

}  // namespace gradwire::gpu

// How a GPU kernel is written here, so that the same code runs on a host for the tests.
//
// A kernel is a struct of its arguments with `tiles()`, the number of thread blocks that it needs,
// and `operator()(tile, team)`, the program of one. A team is that block's threads:
//
//   team.each(f)             runs f(thread) on every thread, then waits for all of them
//   Team::Own<T>             a T for each thread, indexed by the thread
//   team.exclusive_sum(own)  replaces each value by the sum of those before it; returns the total
//   team.words()             kSharedWords words that the threads share
//   Team::add(place, n)      adds atomically, and returns what was there
//
// Code outside `each` runs on every thread alike, and so must not write to memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "common/memory.hpp"

#ifdef __CUDACC__
#define GRADWIRE_HOST_DEVICE __host__ __device__ __forceinline__
#define GRADWIRE_UNROLL _Pragma("unroll")
#else
#define GRADWIRE_HOST_DEVICE inline
#define GRADWIRE_UNROLL
#endif

namespace gradwire::gpu {

inline constexpr unsigned kThreads = 256;
/// A thread takes this many neighbouring elements: one byte of a bit plane, or whole vector loads.
inline constexpr unsigned kOctet = 8;
inline constexpr unsigned kTile = kThreads * kOctet;
inline constexpr unsigned kSharedWords = kTile + 1;

/// std::min takes references, which device code cannot bind to a constant.
constexpr std::size_t lesser(std::size_t a, std::size_t b) { return a < b ? a : b; }

/// The elements of one thread. Beyond the end of a run there are none.
struct Place {
  constexpr Place(std::size_t tile, unsigned thread, std::size_t elements)
      : first(tile * kTile + std::size_t{thread} * kOctet),
        count(static_cast<unsigned>(first < elements ? lesser(elements - first, kOctet) : 0)) {}

  std::size_t first;
  unsigned count;
};

/// Several kernels of one type in one launch, which is how fused tensors share it.
template <class Kernel>
struct Batch {
  /// A launch's arguments may take 4 KiB.
  static constexpr std::size_t kCapacity = 4000 / (sizeof(Kernel) + sizeof(std::uint32_t));

  [[nodiscard]] constexpr std::uint32_t tiles() const { return size == 0 ? 0 : ends[size - 1]; }

  void push_back(const Kernel& kernel) {
    ends[size] = tiles() + static_cast<std::uint32_t>(kernel.tiles());
    kernels[size++] = kernel;
  }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::uint32_t tile, Team& team) const {
    std::uint32_t low = 0;
    for (std::uint32_t high = size - 1; low < high;) {
      const std::uint32_t middle = (low + high) / 2;
      if (tile < ends[middle]) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    kernels[low](tile - (low == 0 ? 0 : ends[low - 1]), team);
  }

  std::uint32_t size = 0;
  std::array<std::uint32_t, kCapacity> ends{};
  std::array<Kernel, kCapacity> kernels{};
};

}  // namespace gradwire::gpu

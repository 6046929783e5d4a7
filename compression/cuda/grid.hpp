// How a GPU kernel is written here, so that the same code runs on a host for the tests.
//
// A kernel is a struct of its arguments with `tiles()`, the number of thread blocks that it needs,
// and `operator()(tile, team)`, the program of one. A team is that block's threads:
//
//   team.each(f)             runs f(thread) on every thread, then waits for all of them
//   Team::Own<T>             a T for each thread, indexed by the thread
//   team.exclusive_sum(own)  replaces each value by the sum of those before it; returns the total
//   team.words<N>()          N words that the threads share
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
#define GRADWIRE_NO_UNROLL _Pragma("unroll 1")
#else
#define GRADWIRE_HOST_DEVICE inline
#define GRADWIRE_UNROLL
#define GRADWIRE_NO_UNROLL
#endif

namespace gradwire::gpu {

inline constexpr unsigned kThreads = 256;
/// This many neighbouring floats are the most that one instruction moves.
inline constexpr unsigned kQuad = 4;
/// A tile is four rows, and a thread has one quad in each. So a warp's accesses are contiguous, and
/// a thread has four of them in flight.
inline constexpr unsigned kRows = 4;
inline constexpr unsigned kRow = kThreads * kQuad;
inline constexpr unsigned kTile = kRows * kRow;
inline constexpr unsigned kPerThread = kRows * kQuad;
inline constexpr unsigned kMostSharedWords = 2 * kTile;

/// std::min takes references, which device code cannot bind to a constant.
constexpr std::size_t lesser(std::size_t a, std::size_t b) { return a < b ? a : b; }

/// The elements of one thread in one tile. Beyond the end of a run there are none.
struct Place {
  constexpr Place(std::size_t tile, unsigned thread, std::size_t elements)
      : first(tile * kTile + std::size_t{thread} * kQuad),
        reach(static_cast<unsigned>(first < elements ? lesser(elements - first, kTile) : 0)) {}

  /// How far the thread's i-th element lies from its first.
  static constexpr unsigned offset(unsigned i) { return i / kQuad * kRow + i % kQuad; }
  [[nodiscard]] constexpr bool has(unsigned i) const { return offset(i) < reach; }
  [[nodiscard]] constexpr bool is_whole() const { return has(kPerThread - 1); }

  std::size_t first;
  unsigned reach;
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

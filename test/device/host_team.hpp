// Runs a GPU kernel on the host. Tiles and threads go in a scrambled order, so a kernel that counts
// on any order, or lacks a barrier, gets wrong results here too.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "collectives/device/kernels.hpp"

namespace gradwire::test {

class HostTeam {
 public:
  template <class T>
  using Own = std::array<T, gpu::kThreads>;

  explicit HostTeam(std::mt19937& random) : random_(random) { words_.fill(0xa5a5a5a5); }

  template <class Function>
  void each(Function function) {
    const unsigned first = random_();
    const unsigned odd_step = random_() | 1;
    for (unsigned i = 0; i < gpu::kThreads; ++i) function((first + i * odd_step) % gpu::kThreads);
  }

  template <class T>
  T exclusive_sum(Own<T>& own) {
    T total = 0;
    for (T& value : own) value = std::exchange(total, total + value);
    return total;
  }

  template <unsigned kWords>
  std::uint32_t* words() {
    static_assert(kWords <= gpu::kMostSharedWords);
    return words_.data();
  }

  template <class T>
  static T add(T* place, T amount) {
    return std::exchange(*place, *place + amount);
  }

 private:
  std::mt19937& random_;
  alignas(16) std::array<std::uint32_t, gpu::kMostSharedWords> words_;
};

inline void run_kernels(const gpu::Launch& launch, std::mt19937& random) {
  std::visit(
      [&](const auto& batch) {
        std::vector<std::uint32_t> tiles(batch.tiles());
        std::iota(tiles.begin(), tiles.end(), 0);
        std::shuffle(tiles.begin(), tiles.end(), random);
        for (const std::uint32_t tile : tiles) {
          HostTeam team(random);
          batch(tile, team);
        }
      },
      launch.batch);
}

}  // namespace gradwire::test

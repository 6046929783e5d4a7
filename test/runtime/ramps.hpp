// Tensors whose sum any rank can check, and threads to submit them from.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <thread>
#include <vector>

#include "gradwire/tensor.hpp"

namespace gradwire::test {

/// rank, rank + 1, and so on.
inline TensorView ramp(std::int64_t count, int rank) {
  TensorView tensor = allocate(DType::kInt32, {count});
  const std::span<std::int32_t> values = tensor.values<std::int32_t>();
  std::iota(values.begin(), values.end(), rank);
  return tensor;
}

inline bool is_sum_of_ramps(const TensorView& sum, int ranks) {
  std::int32_t position = 0;
  return std::ranges::all_of(sum.values<std::int32_t>(), [&](std::int32_t value) {
    return value == ranks * position++ + ranks * (ranks - 1) / 2;
  });
}

/// Runs work(0), work(1) and so on at once, and waits for all.
inline void on_threads(int count, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int thread = 0; thread < count; ++thread) threads.emplace_back(work, thread);
}

}  // namespace gradwire::test

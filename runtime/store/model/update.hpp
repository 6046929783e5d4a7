// The optimizers' element-wise loops. Each reads and writes every array once, and gives the same
// bits on every SIMD level, however a key is cut into runs.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/dtype.hpp"
#include "gradwire/store_optimizer.hpp"

namespace gradwire::store {

inline constexpr std::size_t kMaxStateArrays = 3;

/// Consecutive elements of a shard's arrays, and their gradient.
struct Run {
  std::size_t offset = 0;
  std::size_t count = 0;
  const std::byte* gradient = nullptr;
};

struct UpdateArrays {
  /// float32 or float64: the type of the gradient too.
  DType dtype = DType::kFloat32;
  std::byte* values = nullptr;
  /// In the order of state_names().
  std::array<std::byte*, kMaxStateArrays> state{};
  /// For a row-wise optimizer, whose runs are whole rows.
  std::size_t row_width = 1;
};

/// What differs from one update to the next.
struct UpdateStep {
  double rate = 0;
  double weight_decay = 0;
  /// Counts the key's updates, from 1.
  std::int64_t number = 1;
  /// From clip_norm.
  double clip_factor = 1;
};

/// `optimizer` is resolved.
void apply_update(const Optimizer& optimizer, const UpdateStep& step, const UpdateArrays& arrays,
                  std::span<const Run> runs);

/// Of the runs' gradients, which hold float32 or float64.
double sum_of_squares(DType dtype, std::span<const Run> runs);

}  // namespace gradwire::store

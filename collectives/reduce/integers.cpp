// Reduces integers and bools through a tile of partial results that stays in the L1 cache. The
// loops are plain, and the compiler vectorises them for each target: Highway 1.0 lacks 8-bit and
// 64-bit products, and integer results cannot differ between targets.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

#include "collectives/reduce/kernels.hpp"
#include "common/simd.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collectives/reduce/integers.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradwire::HWY_NAMESPACE {
namespace {

constexpr std::size_t kTileBytes = 2048;

/// What holds a T. Bools are bytes, because a tensor's may be neither 0 nor 1.
template <class T>
using Stored = std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>;

template <class T>
HWY_INLINE Stored<T> load(const std::byte* array, std::size_t index) {
  Stored<T> value;
  std::memcpy(&value, array + index * sizeof value, sizeof value);
  return static_cast<T>(value);
}

template <ReduceOp kOp, class T>
HWY_INLINE T combine(T left, T right) {
  // Unsigned arithmetic wraps, where signed overflow is undefined.
  using Wrapping = std::common_type_t<std::make_unsigned_t<T>, unsigned>;
  if constexpr (kOp == ReduceOp::kMin) return right < left ? right : left;
  if constexpr (kOp == ReduceOp::kMax) return right > left ? right : left;
  const auto a = static_cast<Wrapping>(static_cast<std::make_unsigned_t<T>>(left));
  const auto b = static_cast<Wrapping>(static_cast<std::make_unsigned_t<T>>(right));
  return static_cast<T>(kOp == ReduceOp::kSum ? a + b : a * b);
}

/// Folds elements [first, first + count) of every input into `tile`.
template <class Input, ReduceOp kOp, class Partial>
void fold(const ReduceBuffers& buffers, std::size_t first, std::size_t count,
          Partial* HWY_RESTRICT tile) {
  const std::byte* const leftmost = buffers.inputs[0];
  // NOLINTBEGIN(bugprone-signed-char-misuse): int8 is a number here, not a character
  for (std::size_t i = 0; i < count; ++i) tile[i] = load<Input>(leftmost, first + i);
  // NOLINTEND(bugprone-signed-char-misuse)
  for (const std::byte* input : buffers.inputs.subspan(1)) {
    for (std::size_t i = 0; i < count; ++i) {
      tile[i] = combine<kOp, Partial>(tile[i], load<Input>(input, first + i));
    }
  }
}

template <class T>
void divide_down(T* tile, std::size_t count, std::int64_t divisor) {
  if (divisor == 1) return;
  if (std::has_single_bit(static_cast<std::uint64_t>(divisor))) {
    const int shift = std::countr_zero(static_cast<std::uint64_t>(divisor));
    for (std::size_t i = 0; i < count; ++i) {
      tile[i] = static_cast<T>(std::int64_t{tile[i]} >> shift);
    }
    return;
  }
  for (std::size_t i = 0; i < count; ++i) {
    tile[i] = static_cast<T>(tile[i] / divisor - (tile[i] % divisor < 0 ? 1 : 0));
  }
}

template <class Output, class Partial>
void store(const Partial* HWY_RESTRICT tile, std::size_t first, std::size_t count,
           std::byte* output) {
  if (output == nullptr) return;
  for (std::size_t i = 0; i < count; ++i) {
    const Stored<Output> value = static_cast<Output>(tile[i]);
    std::memcpy(output + (first + i) * sizeof value, &value, sizeof value);
  }
}

template <class Input, class Partial, class Output, ReduceOp kOp>
void reduce_tiles(const ReduceStep& step, const ReduceBuffers& buffers) {
  alignas(64) std::array<Partial, kTileBytes / sizeof(Partial)> tile;
  for (std::size_t first = 0; first < buffers.count; first += tile.size()) {
    const std::size_t count = std::min(tile.size(), buffers.count - first);
    fold<Input, kOp>(buffers, first, count, tile.data());
    divide_down(tile.data(), count, step.divisor);
    for (std::byte* output : {buffers.output, buffers.second_output}) {
      store<Output>(tile.data(), first, count, output);
    }
  }
}

template <class T>
void reduce_type(const ReduceStep& step, const ReduceBuffers& buffers) {
  using Wide = std::int64_t;
  constexpr bool kBool = std::is_same_v<T, bool>;
  constexpr ReduceOp kSum = ReduceOp::kSum;
  switch (step.op) {
    case ReduceOp::kAverage:
      if (step.input_type == step.output_type) return reduce_tiles<T, Wide, T, kSum>(step, buffers);
      if (step.input_type == DType::kInt64) return reduce_tiles<Wide, Wide, T, kSum>(step, buffers);
      return reduce_tiles<T, Wide, Wide, kSum>(step, buffers);
    case ReduceOp::kSum:
      return reduce_tiles<T, Stored<T>, T, (kBool ? ReduceOp::kMax : kSum)>(step, buffers);
    case ReduceOp::kMin:
      return reduce_tiles<T, Stored<T>, T, ReduceOp::kMin>(step, buffers);
    case ReduceOp::kMax:
      return reduce_tiles<T, Stored<T>, T, ReduceOp::kMax>(step, buffers);
    case ReduceOp::kProduct:
      return reduce_tiles<T, Stored<T>, T, ReduceOp::kProduct>(step, buffers);
  }
}

void integer_kernel(const ReduceStep& step, const ReduceBuffers& buffers) {
  switch (step.input_type == DType::kInt64 ? step.output_type : step.input_type) {
    case DType::kBool:
      return reduce_type<bool>(step, buffers);
    case DType::kInt8:
      return reduce_type<std::int8_t>(step, buffers);
    case DType::kUInt8:
      return reduce_type<std::uint8_t>(step, buffers);
    case DType::kInt16:
      return reduce_type<std::int16_t>(step, buffers);
    case DType::kInt32:
      return reduce_type<std::int32_t>(step, buffers);
    default:
      return reduce_type<std::int64_t>(step, buffers);
  }
}

}  // namespace
}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire {

HWY_EXPORT(integer_kernel);

void reduce_integers(const ReduceStep& step, const ReduceBuffers& buffers) {
  HWY_DYNAMIC_DISPATCH(integer_kernel)(step, buffers);
}

}  // namespace gradwire
#endif

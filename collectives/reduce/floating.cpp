// Reduces floating-point types in one pass: a few vectors of partial results stay in registers
// while every input is folded in, so each byte is read once and written once.
#include <array>
#include <bit>

#include "collectives/reduce/kernels.hpp"
#include "common/prefetch.hpp"
#include "common/simd.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collectives/reduce/floating.cpp"
#include <hwy/foreach_target.h>

#include "common/half-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace gradwire::HWY_NAMESPACE {
namespace {

template <ReduceOp kOp, class V>
HWY_INLINE V combine(V left, V right) {
  if constexpr (kOp == ReduceOp::kSum) {
    return hn::Add(left, right);
  } else if constexpr (kOp == ReduceOp::kProduct) {
    return hn::Mul(left, right);
  } else {
    // The instructions for min and max treat NaN and the two zeros differently on each processor.
    const auto better = kOp == ReduceOp::kMin ? hn::Lt(right, left) : hn::Gt(right, left);
    return hn::IfThenElse(hn::Eq(right, right), hn::IfThenElse(better, right, left), right);
  }
}

/// Prefetches for `count` elements at `index`. An input that is also written is claimed at once,
/// which saves a line in shared memory a second trip between the cores.
template <DType kInput>
HWY_INLINE void prefetch(const ReduceBuffers& buffers, std::size_t output_bytes, std::size_t index,
                         std::size_t count) {
  for (const std::byte* input : buffers.inputs) {
    if (input == buffers.output || input == buffers.second_output) continue;
    for (std::size_t i = 0; i < count * size_of(kInput); i += kCacheLineBytes) {
      prefetch_ahead_to_read(input + index * size_of(kInput) + i);
    }
  }
  for (std::size_t i = 0; i < count * output_bytes; i += kCacheLineBytes) {
    prefetch_ahead_to_write(buffers.output + index * output_bytes + i);
    if (buffers.second_output == nullptr) continue;
    prefetch_ahead_to_write(buffers.second_output + index * output_bytes + i);
  }
}

/// Reduces from `index` on, kWidth vectors at a time, and returns where less than that is left.
/// It takes its arguments by value: a store through std::byte* could change any that it refers to.
template <DType kInput, ReduceOp kOp, std::size_t kWidth, class D>
std::size_t reduce_vectors(D d, const ReduceStep step, const ReduceBuffers buffers,
                           std::size_t index) {
  using Lane = hn::TFromD<D>;
  const std::size_t lanes = hn::Lanes(d);
  if (index + kWidth * lanes > buffers.count) return index;
  // Multiplying by the inverse of a power of two gives the bits of the division, sooner.
  const bool divides = !std::has_single_bit(static_cast<std::uint64_t>(step.divisor));
  const auto divisor = hn::Set(d, static_cast<Lane>(step.divisor));
  const auto inverse = hn::Set(d, 1 / static_cast<Lane>(step.divisor));
  const auto prescale = hn::Set(d, static_cast<Lane>(step.prescale));
  const auto postscale = hn::Set(d, static_cast<Lane>(step.postscale));
  [[maybe_unused]] const std::size_t output_bytes = size_of(step.output_type);

  for (; index + kWidth * lanes <= buffers.count; index += kWidth * lanes) {
    if constexpr (kWidth > 1) prefetch<kInput>(buffers, output_bytes, index, kWidth * lanes);
    std::array<hn::Vec<D>, kWidth> partial;
#pragma GCC unroll 4
    for (std::size_t v = 0; v < kWidth; ++v) {
      partial[v] = hn::Mul(prescale, load_floats(d, kInput, buffers.inputs[0], index + v * lanes));
    }
    for (const std::byte* input : buffers.inputs.subspan(1)) {
#pragma GCC unroll 4
      for (std::size_t v = 0; v < kWidth; ++v) {
        const auto term = hn::Mul(prescale, load_floats(d, kInput, input, index + v * lanes));
        partial[v] = combine<kOp>(partial[v], term);
      }
    }
#pragma GCC unroll 4
    for (std::size_t v = 0; v < kWidth; ++v) {
      const auto mean = divides ? hn::Div(partial[v], divisor) : hn::Mul(partial[v], inverse);
      const auto result = hn::Mul(postscale, mean);
      store_floats(result, d, step.output_type, buffers.output, index + v * lanes);
      if (buffers.second_output != nullptr) {
        store_floats(result, d, step.output_type, buffers.second_output, index + v * lanes);
      }
    }
  }
  return index;
}

/// The sum or average of two, which is most of the work of two ranks or hosts. In the cache the
/// general loop is bound by its instructions, and this has a third as many.
template <DType kType, bool kTwoOutputs, class D>
std::size_t add_pair(D d, hn::TFromD<D> factor, const ReduceBuffers buffers) {
  constexpr std::size_t kLine = kCacheLineBytes / size_of(kType);
  const auto scale = hn::Set(d, factor);
  const std::byte* const left = buffers.inputs[0];
  const std::byte* const right = buffers.inputs[1];
  const auto is_written = [&](const std::byte* input) {
    return input == buffers.output || input == buffers.second_output;
  };
  const bool left_is_written = is_written(left);
  const bool right_is_written = is_written(right);

  const std::size_t whole = buffers.count / kLine * kLine;
  for (std::size_t line = 0; line < whole; line += kLine) {
    const std::size_t at = line * size_of(kType);
    if (!left_is_written) prefetch_ahead_to_read(left + at);
    if (!right_is_written) prefetch_ahead_to_read(right + at);
    prefetch_ahead_to_write(buffers.output + at);
    if constexpr (kTwoOutputs) prefetch_ahead_to_write(buffers.second_output + at);
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kLine; i += hn::Lanes(d)) {
      const auto result = hn::Mul(scale, hn::Add(load_floats(d, kType, left, line + i),
                                                 load_floats(d, kType, right, line + i)));
      store_floats(result, d, kType, buffers.output, line + i);
      if constexpr (kTwoOutputs) store_floats(result, d, kType, buffers.second_output, line + i);
    }
  }
  return whole;
}

/// Returns how many elements it has reduced: none, unless add_pair gives the general loop's bits.
template <class Lane, DType kInput>
std::size_t try_add_pair(const ReduceStep& step, const ReduceBuffers& buffers) {
  if (buffers.inputs.size() != 2 || step.output_type != kInput || step.prescale != 1 ||
      step.postscale != 1 || !std::has_single_bit(static_cast<std::uint64_t>(step.divisor))) {
    return 0;
  }
  const hn::CappedTag<Lane, kCacheLineBytes / size_of(kInput)> d;
  const Lane factor = 1 / static_cast<Lane>(step.divisor);
  return buffers.second_output == nullptr ? add_pair<kInput, false>(d, factor, buffers)
                                          : add_pair<kInput, true>(d, factor, buffers);
}

template <class Lane, DType kInput, ReduceOp kOp>
void reduce_with(const ReduceStep& step, const ReduceBuffers& buffers) {
  std::size_t index = 0;
#if HWY_TARGET != HWY_SCALAR
  // Sums are the hot case. For the other operators, unrolling is not worth its build time.
  if constexpr (kOp == ReduceOp::kSum) {
    index = try_add_pair<Lane, kInput>(step, buffers);
    index = reduce_vectors<kInput, kOp, 4>(hn::ScalableTag<Lane>(), step, buffers, index);
  }
  index = reduce_vectors<kInput, kOp, 1>(hn::ScalableTag<Lane>(), step, buffers, index);
#endif
  reduce_vectors<kInput, kOp, 1>(hn::CappedTag<Lane, 1>(), step, buffers, index);
}

template <class Lane, DType kInput>
void reduce_from(const ReduceStep& step, const ReduceBuffers& buffers) {
  switch (step.op) {
    case ReduceOp::kSum:
    case ReduceOp::kAverage:
      return reduce_with<Lane, kInput, ReduceOp::kSum>(step, buffers);
    case ReduceOp::kMin:
      return reduce_with<Lane, kInput, ReduceOp::kMin>(step, buffers);
    case ReduceOp::kMax:
      return reduce_with<Lane, kInput, ReduceOp::kMax>(step, buffers);
    case ReduceOp::kProduct:
      return reduce_with<Lane, kInput, ReduceOp::kProduct>(step, buffers);
  }
}

void floating_kernel(const ReduceStep& step, const ReduceBuffers& buffers) {
  switch (step.input_type) {
    case DType::kFloat16:
      return reduce_from<float, DType::kFloat16>(step, buffers);
    case DType::kBFloat16:
      return reduce_from<float, DType::kBFloat16>(step, buffers);
    case DType::kFloat32:
      return reduce_from<float, DType::kFloat32>(step, buffers);
    default:
      return reduce_from<double, DType::kFloat64>(step, buffers);
  }
}

std::int64_t current_target() { return HWY_TARGET; }

}  // namespace
}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire {

HWY_EXPORT(floating_kernel);
HWY_EXPORT(current_target);

void reduce_floating(const ReduceStep& step, const ReduceBuffers& buffers) {
  HWY_DYNAMIC_DISPATCH(floating_kernel)(step, buffers);
}

std::string_view simd_level() { return hwy::TargetName(HWY_DYNAMIC_DISPATCH(current_target)()); }

}  // namespace gradwire
#endif

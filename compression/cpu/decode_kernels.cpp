// The passes that write a result: they finish a sum and store it as the tensor's type.
#include "common/simd.hpp"
#include "compression/cpu/kernels.hpp"
#include "compression/format/two_bit.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compression/cpu/decode_kernels.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "common/half-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace gradwire::HWY_NAMESPACE {
namespace {

using Floats = hn::ScalableTag<float>;
constexpr Floats kD;
constexpr std::size_t kLanes = hn::MaxLanes(kD);

/// Writes sums to a destination, by vectors or one at a time.
class Finisher {
 public:
  explicit Finisher(const Destination& to)
      : to_(to),
        // Multiplying by the inverse of a power of two gives the bits of the division, sooner.
        divides_(!std::has_single_bit(static_cast<std::uint64_t>(to.finish.divisor))),
        divisor_(static_cast<float>(to.finish.divisor)),
        inverse_(1 / divisor_),
        precision_(to.precision == to.dtype ? DType::kFloat32 : to.precision) {}

  HWY_INLINE void store(hn::Vec<Floats> sum, std::size_t index) const {
    auto value =
        divides_ ? hn::Div(sum, hn::Set(kD, divisor_)) : hn::Mul(sum, hn::Set(kD, inverse_));
    value = hn::Mul(hn::Set(kD, to_.finish.postscale), value);
    if (precision_ == DType::kFloat16) value = widen_float16(kD, narrow_float16(kD, value));
    if (precision_ == DType::kBFloat16) value = widen_bfloat16(kD, narrow_bfloat16(kD, value));
    // A store waits for its cache line to be read, and the processor looks only a few stores ahead.
    hwy::Prefetch(to_.data + index * (is_half(to_.dtype) ? 2 : 4) + kAheadBytes);
    store_floats(value, kD, to_.dtype, to_.data, index);
  }

  void store_one(float sum, std::size_t index) const {
    std::array<std::byte, sizeof(float)> rounded{};
    store_float(finished(sum, to_.finish), precision_, rounded.data(), 0);
    store_float(load_float(precision_, rounded.data(), 0), to_.dtype, to_.data, index);
  }

  static constexpr std::size_t kAheadBytes = 2048;

 private:
  Destination to_;
  bool divides_;
  float divisor_;
  float inverse_;
  DType precision_;
};

void sum_kernel(std::span<const FloatArray> terms, std::size_t count, const Destination& to) {
  constexpr std::size_t kWidth = 4;
  constexpr float kIdentity = -0.0F;
  const Finisher finisher(to);
  std::size_t index = 0;
  for (; index + kWidth * kLanes <= count; index += kWidth * kLanes) {
    std::array<hn::Vec<Floats>, kWidth> sums;
    sums.fill(hn::Set(kD, kIdentity));
    for (const FloatArray term : terms) {
#pragma GCC unroll 4
      for (std::size_t v = 0; v < kWidth; ++v) {
        const std::size_t at = index + v * kLanes;
        hwy::Prefetch(term.data + at * (is_half(term.dtype) ? 2 : 4) + Finisher::kAheadBytes);
        sums[v] = hn::Add(sums[v], load_floats(kD, term.dtype, term.data, at));
      }
    }
#pragma GCC unroll 4
    for (std::size_t v = 0; v < kWidth; ++v) finisher.store(sums[v], index + v * kLanes);
  }
  for (; index < count; ++index) {
    float sum = kIdentity;
    for (const FloatArray term : terms) sum += load_float(term.dtype, term.data, index);
    finisher.store_one(sum, index);
  }
}

HWY_INLINE hn::Mask<Floats> mask_of(PlaneWord word) {
  return hn::LoadMaskBits(kD, reinterpret_cast<const std::uint8_t*>(&word));
}

void dequantize_kernel(const Planes planes, std::size_t count, float threshold,
                       const Destination& to) {
  constexpr std::size_t kVectors = kPlaneWordBits / kLanes;
  const Finisher finisher(to);
  const auto sign_weight = hn::Set(kD, -static_cast<float>(1U << (planes.count - 1)));
  const auto nan = hn::Set(kD, std::numeric_limits<float>::quiet_NaN());
  const std::size_t whole_words = count / kPlaneWordBits;

  for (std::size_t w = 0; w < whole_words; ++w) {
    // Levels are small whole numbers, so float32 adds up their bits' weights exactly.
    std::array<hn::Vec<Floats>, kVectors> levels;
    auto weight = sign_weight;
    const auto signs = planes.word(planes.count - 1, w);
#pragma GCC unroll 8
    for (std::size_t v = 0; v < kVectors; ++v) {
      levels[v] = hn::IfThenElseZero(mask_of(signs >> (v * kLanes)), weight);
    }
    for (std::size_t plane = planes.count - 1; plane-- > 0;) {
      const auto word = planes.word(plane, w);
      weight = hn::Mul(weight, hn::Set(kD, 0.5F));
#pragma GCC unroll 8
      for (std::size_t v = 0; v < kVectors; ++v) {
        levels[v] = hn::Sub(levels[v], hn::IfThenElseZero(mask_of(word >> (v * kLanes)), weight));
      }
    }
#pragma GCC unroll 4
    for (std::size_t v = 0; v < kVectors; ++v) {
      const auto sum = hn::Mul(levels[v], hn::Set(kD, threshold));
      finisher.store(hn::IfThenElse(hn::Eq(levels[v], sign_weight), nan, sum),
                     w * kPlaneWordBits + v * kLanes);
    }
  }
  for (std::size_t i = whole_words * kPlaneWordBits; i < count; ++i) {
    std::uint32_t bits = 0;
    for (std::size_t plane = 0; plane < planes.count; ++plane) {
      bits |= ((planes.word(plane, whole_words) >> (i % kPlaneWordBits)) & 1) << plane;
    }
    finisher.store_one(dequantize(bits, planes.count, threshold), i);
  }
}

}  // namespace
}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire {

HWY_EXPORT(sum_kernel);
HWY_EXPORT(dequantize_kernel);

void sum_arrays(std::span<const FloatArray> terms, std::size_t count, const Destination& to) {
  HWY_DYNAMIC_DISPATCH(sum_kernel)(terms, count, to);
}

void dequantize_run(const Planes& planes, std::size_t count, float threshold,
                    const Destination& to) {
  HWY_DYNAMIC_DISPATCH(dequantize_kernel)(planes, count, threshold, to);
}

}  // namespace gradwire
#endif

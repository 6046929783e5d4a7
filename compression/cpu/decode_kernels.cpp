// The passes that add blocks up, finish the sum and store it as the tensor's type.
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

/// Kernels work on a few vectors at a time, and so branch on types and options that much less.
constexpr std::size_t kGroupVectors = 4;
constexpr std::size_t kGroupElements = kGroupVectors * kLanes;
using Group = std::array<hn::Vec<Floats>, kGroupVectors>;

#define GRADWIRE_FOR_EACH_VECTOR(v) \
  _Pragma("GCC unroll 4") for (std::size_t v = 0; (v) < kGroupVectors; ++(v))

/// The processor's own prefetcher stops at the end of each page.
template <DType kType>
HWY_INLINE void prefetch_beyond(const std::byte* array, std::size_t index) {
  constexpr std::size_t kAheadBytes = 2048;
  for (std::size_t i = 0; i < kGroupElements * size_of(kType); i += kCacheLineBytes) {
    hwy::Prefetch(array + index * size_of(kType) + kAheadBytes + i);
  }
}

template <DType kType>
HWY_INLINE void add_group(Group& sums, const std::byte* array, std::size_t index) {
  prefetch_beyond<kType>(array, index);
  GRADWIRE_FOR_EACH_VECTOR(v) {
    sums[v] = hn::Add(sums[v], load_floats(kD, kType, array, index + v * kLanes));
  }
}

template <DType kType>
HWY_INLINE void store_group(const Group& values, std::byte* array, std::size_t index) {
  prefetch_beyond<kType>(array, index);
  GRADWIRE_FOR_EACH_VECTOR(v) { store_floats(values[v], kD, kType, array, index + v * kLanes); }
}

/// Writes sums to a destination, by groups or one at a time.
class Finisher {
 public:
  explicit Finisher(const Destination& to)
      : to_(to),
        // Multiplying by the inverse of a power of two gives the bits of the division, sooner.
        divides_(!std::has_single_bit(static_cast<std::uint64_t>(to.finish.divisor))),
        divisor_(static_cast<float>(to.finish.divisor)),
        inverse_(1 / divisor_),
        precision_(to.precision == to.dtype ? DType::kFloat32 : to.precision) {}

  HWY_INLINE void store(Group& sums, std::size_t index) const {
    if (divides_) {
      GRADWIRE_FOR_EACH_VECTOR(v) { sums[v] = hn::Div(sums[v], hn::Set(kD, divisor_)); }
    } else {
      GRADWIRE_FOR_EACH_VECTOR(v) { sums[v] = hn::Mul(sums[v], hn::Set(kD, inverse_)); }
    }
    GRADWIRE_FOR_EACH_VECTOR(v) { sums[v] = hn::Mul(hn::Set(kD, to_.finish.postscale), sums[v]); }
    if (precision_ == DType::kFloat16) {
      GRADWIRE_FOR_EACH_VECTOR(v) { sums[v] = widen_float16(kD, narrow_float16(kD, sums[v])); }
    } else if (precision_ == DType::kBFloat16) {
      GRADWIRE_FOR_EACH_VECTOR(v) { sums[v] = widen_bfloat16(kD, narrow_bfloat16(kD, sums[v])); }
    }
    if (to_.dtype == DType::kFloat32) return store_group<DType::kFloat32>(sums, to_.data, index);
    if (to_.dtype == DType::kFloat16) return store_group<DType::kFloat16>(sums, to_.data, index);
    store_group<DType::kBFloat16>(sums, to_.data, index);
  }

  void store_one(float sum, std::size_t index) const {
    std::array<std::byte, sizeof(float)> rounded{};
    store_float(finished(sum, to_.finish), precision_, rounded.data(), 0);
    store_float(load_float(precision_, rounded.data(), 0), to_.dtype, to_.data, index);
  }

 private:
  Destination to_;
  bool divides_;
  float divisor_;
  float inverse_;
  DType precision_;
};

void sum_kernel(std::span<const FloatArray> terms, std::size_t count, const Destination& to) {
  constexpr float kIdentity = -0.0F;
  const Finisher finisher(to);
  std::size_t index = 0;
  for (; index + kGroupElements <= count; index += kGroupElements) {
    Group sums;
    GRADWIRE_FOR_EACH_VECTOR(v) { sums[v] = hn::Set(kD, kIdentity); }
    for (const FloatArray term : terms) {
      if (term.dtype == DType::kFloat32) {
        add_group<DType::kFloat32>(sums, term.data, index);
      } else if (term.dtype == DType::kFloat16) {
        add_group<DType::kFloat16>(sums, term.data, index);
      } else {
        add_group<DType::kBFloat16>(sums, term.data, index);
      }
    }
    finisher.store(sums, index);
  }
  for (; index < count; ++index) {
    float sum = kIdentity;
    for (const FloatArray term : terms) sum += load_float(term.dtype, term.data, index);
    finisher.store_one(sum, index);
  }
}

/// A ripple-carry adder, in which every bit of a vector works on an element of its own. Returns the
/// words that it has done, which are whole vectors.
template <class D>
std::size_t add_plane_vectors(D d, std::span<const Planes> terms, std::size_t first_word,
                              std::size_t words, const PlanesOf<std::byte> sum) {
  std::size_t w = 0;
  for (; w + hn::Lanes(d) <= words; w += hn::Lanes(d)) {
    std::array<hn::Vec<D>, kMaxPlanes> levels;
    auto not_finite = hn::Zero(d);
    for (const Planes& term : terms) {
      auto bits = hn::Zero(d);
      auto any_low_bit = hn::Zero(d);
      auto carry = hn::Zero(d);
      for (std::size_t p = 0; p < sum.count; ++p) {
        // A term's last plane is its sign, which also stands for all the planes above.
        if (p < term.count) {
          any_low_bit = hn::Or(any_low_bit, bits);
          bits = hn::LoadU(d, reinterpret_cast<const PlaneWord*>(term.address(p, first_word + w)));
        }
        const auto before = &term == terms.data() ? hn::Zero(d) : levels[p];
        const auto either = hn::Xor(before, bits);
        levels[p] = hn::Xor(either, carry);
        carry = hn::Or(hn::And(before, bits), hn::And(either, carry));
      }
      not_finite = hn::Or(not_finite, hn::AndNot(any_low_bit, bits));
    }
    for (std::size_t p = 0; p < sum.count; ++p) {
      hn::StoreU(
          p + 1 < sum.count ? hn::AndNot(not_finite, levels[p]) : hn::Or(not_finite, levels[p]), d,
          reinterpret_cast<PlaneWord*>(sum.address(p, w)));
    }
  }
  return w;
}

void add_planes_kernel(std::span<const Planes> terms, std::size_t first_word, std::size_t words,
                       PlanesOf<std::byte> sum) {
  const std::size_t done =
      add_plane_vectors(hn::ScalableTag<PlaneWord>(), terms, first_word, words, sum);
  sum.data = sum.address(0, done);
  add_plane_vectors(hn::CappedTag<PlaneWord, 1>(), terms, first_word + done, words - done, sum);
}

constexpr std::array<std::uint32_t, 32> kSingleBits = [] {
  std::array<std::uint32_t, 32> bits{};
  for (std::size_t i = 0; i < bits.size(); ++i) bits[i] = 1U << i;
  return bits;
}();

/// Which lanes of vector `v`, in the group that begins at `index`, have their bit set in `plane`.
HWY_INLINE hn::Mask<Floats> bits_in(const std::byte* plane, std::size_t index, std::size_t v) {
  const hn::RebindToUnsigned<Floats> du;
  auto bits = load_at<std::uint32_t>(plane, index / 32 + v * kLanes / 32);
  if constexpr (kGroupElements < 32) bits >>= index % 32;
  const auto lane_bits = hn::LoadU(du, &kSingleBits[v * kLanes % 32]);
  return hn::RebindMask(kD, hn::TestBit(hn::Set(du, bits), lane_bits));
}

void dequantize_kernel(const Planes planes, std::size_t count, float threshold,
                       const Destination& to) {
  const Finisher finisher(to);
  const std::size_t sign = planes.count - 1;
  const auto sign_weight = hn::Set(kD, -static_cast<float>(1U << sign));
  const auto nan = hn::Set(kD, std::numeric_limits<float>::quiet_NaN());
  std::size_t index = 0;
  for (; index + kGroupElements <= count; index += kGroupElements) {
    // Levels are small whole numbers, so float32 adds up their bits' weights exactly.
    Group levels;
    GRADWIRE_FOR_EACH_VECTOR(v) {
      levels[v] = hn::IfThenElseZero(bits_in(planes.address(sign, 0), index, v), sign_weight);
    }
    auto weight = hn::Set(kD, 1);
    for (std::size_t plane = 0; plane < sign; ++plane, weight = hn::Add(weight, weight)) {
      GRADWIRE_FOR_EACH_VECTOR(v) {
        const auto set = bits_in(planes.address(plane, 0), index, v);
        levels[v] = hn::Add(levels[v], hn::IfThenElseZero(set, weight));
      }
    }
    GRADWIRE_FOR_EACH_VECTOR(v) {
      const auto not_finite = hn::IfThenElseZero(hn::Eq(levels[v], sign_weight), nan);
      levels[v] = hn::Or(hn::Mul(levels[v], hn::Set(kD, threshold)), not_finite);
    }
    finisher.store(levels, index);
  }
  for (; index < count; ++index) {
    std::uint32_t bits = 0;
    for (std::size_t plane = 0; plane < planes.count; ++plane) {
      const auto word = load_at<PlaneWord>(planes.address(plane, index / kPlaneWordBits), 0);
      bits |= ((word >> (index % kPlaneWordBits)) & 1) << plane;
    }
    finisher.store_one(dequantize(bits, planes.count, threshold), index);
  }
}

}  // namespace
}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire {

HWY_EXPORT(sum_kernel);
HWY_EXPORT(add_planes_kernel);
HWY_EXPORT(dequantize_kernel);

void sum_arrays(std::span<const FloatArray> terms, std::size_t count, const Destination& to) {
  HWY_DYNAMIC_DISPATCH(sum_kernel)(terms, count, to);
}

void add_planes(std::span<const Planes> terms, std::size_t first_word, std::size_t words,
                const PlanesOf<std::byte>& sum) {
  HWY_DYNAMIC_DISPATCH(add_planes_kernel)(terms, first_word, words, sum);
}

void dequantize_run(const Planes& planes, std::size_t count, float threshold,
                    const Destination& to) {
  HWY_DYNAMIC_DISPATCH(dequantize_kernel)(planes, count, threshold, to);
}

}  // namespace gradwire
#endif

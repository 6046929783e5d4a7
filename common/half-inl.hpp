// Loads and stores vectors of float32 as float32, float16 or bfloat16, with the bits of half.hpp on
// every target. Highway's own conversions truncate or lose infinities on some of them.

// Highway compiles this header once for each target, so the guard toggles.
#if defined(GRADWIRE_COMMON_HALF_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef GRADWIRE_COMMON_HALF_INL
#undef GRADWIRE_COMMON_HALF_INL
#else
#define GRADWIRE_COMMON_HALF_INL
#endif

#include <limits>

#include "common/half.hpp"
#include "common/simd.hpp"

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradwire::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// The tag of as many half-type lanes as `D` has, as raw bits.
template <class D>
using HalfBits = hn::Rebind<std::uint16_t, D>;

template <class D>
HWY_INLINE hn::Vec<D> canonical_nans(D d, hn::Vec<D> values) {
  const auto nan = hn::Set(d, std::numeric_limits<hn::TFromD<D>>::quiet_NaN());
  return hn::IfThenElse(hn::Eq(values, values), values, nan);
}

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3  // F16C converts as IEEE 754 says

template <class D>
HWY_INLINE hn::Vec<D> widen_float16(D d, hn::Vec<HalfBits<D>> halves) {
  return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), halves));
}

template <class D>
HWY_INLINE hn::Vec<HalfBits<D>> narrow_float16(D d, hn::Vec<D> values) {
  const hn::Rebind<hwy::float16_t, D> df16;
  return hn::BitCast(HalfBits<D>(), hn::DemoteTo(df16, canonical_nans(d, values)));
}

#else

template <class D>
HWY_INLINE hn::Vec<D> widen_float16(D d, hn::Vec<HalfBits<D>> halves) {
  const hn::RebindToSigned<D> di;
  const auto wide = hn::PromoteTo(di, halves);
  const auto magnitude = hn::And(wide, hn::Set(di, 0x7fff));
  const auto special = hn::Gt(magnitude, hn::Set(di, kFloat16InfinityBits - 1));
  const auto normal = hn::Or(hn::Add(hn::ShiftLeft<13>(magnitude), hn::Set(di, kFloat16Rebias)),
                             hn::IfThenElseZero(special, hn::Set(di, kFloatInfinityBits)));
  const auto subnormal = hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, 0x1p-24F));
  const auto bits = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kFloat16SmallestNormalBits)),
                                   hn::BitCast(di, subnormal), normal);
  const auto sign = hn::BitCast(hn::RebindToUnsigned<D>(), hn::Xor(wide, magnitude));
  return hn::Or(hn::BitCast(d, bits), hn::BitCast(d, hn::ShiftLeft<16>(sign)));
}

template <class D>
HWY_INLINE hn::Vec<HalfBits<D>> narrow_float16(D d, hn::Vec<D> values) {
  const hn::RebindToUnsigned<D> du;
  const auto magnitude = hn::Abs(values);
  const auto bits = hn::BitCast(du, magnitude);
  const auto odd = hn::And(hn::ShiftRight<13>(bits), hn::Set(du, 1));
  const auto rounded = hn::Add(hn::Sub(bits, hn::Set(du, kFloat16Rebias - 0xfff)), odd);
  const auto normal = hn::Min(hn::ShiftRight<13>(rounded), hn::Set(du, kFloat16InfinityBits));
  const auto one_half = hn::Set(d, 0.5F);
  const auto subnormal =
      hn::Sub(hn::BitCast(du, hn::Add(magnitude, one_half)), hn::BitCast(du, one_half));
  const auto tiny = hn::RebindMask(du, hn::Lt(magnitude, hn::Set(d, 0x1p-14F)));
  const auto sign = hn::And(hn::ShiftRight<16>(hn::BitCast(du, values)), hn::Set(du, 0x8000));
  const auto number = hn::Or(hn::IfThenElse(tiny, subnormal, normal), sign);
  const auto is_number = hn::RebindMask(du, hn::Eq(values, values));
  return hn::TruncateTo(HalfBits<D>(),
                        hn::IfThenElse(is_number, number, hn::Set(du, kFloat16NanBits)));
}

#endif

template <class D>
HWY_INLINE hn::Vec<D> widen_bfloat16(D d, hn::Vec<HalfBits<D>> halves) {
  return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), halves)));
}

template <class D>
HWY_INLINE hn::Vec<HalfBits<D>> narrow_bfloat16(D d, hn::Vec<D> values) {
  const hn::RebindToUnsigned<D> du;
  const auto bits = hn::BitCast(du, canonical_nans(d, values));
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1));
  const auto rounded = hn::Add(hn::Add(bits, hn::Set(du, 0x7fff)), odd);
  return hn::TruncateTo(HalfBits<D>(), hn::ShiftRight<16>(rounded));
}

/// Lanes(d) elements of `array` from `index` on. `dtype` is a half type, or that of the lanes.
/// A constant `dtype` costs nothing, and a variable one a well-predicted branch.
template <class D>
HWY_INLINE hn::Vec<D> load_floats(D d, DType dtype, const std::byte* array, std::size_t index) {
  using Lane = hn::TFromD<D>;
  if constexpr (sizeof(Lane) == sizeof(float)) {
    if (is_half(dtype)) {
      const auto halves =
          hn::LoadU(HalfBits<D>(), reinterpret_cast<const std::uint16_t*>(array) + index);
      return dtype == DType::kFloat16 ? widen_float16(d, halves) : widen_bfloat16(d, halves);
    }
  }
  if constexpr (hn::MaxLanes(D()) == 1) {
    Lane value;  // the intrinsics for a single lane expect it to be aligned
    std::memcpy(&value, array + index * sizeof value, sizeof value);
    return hn::Set(d, value);
  }
  return hn::LoadU(d, reinterpret_cast<const Lane*>(array) + index);
}

/// The inverse of load_floats. It rounds, and writes any NaN as the canonical one.
template <class D>
HWY_INLINE void store_floats(hn::Vec<D> values, D d, DType dtype, std::byte* array,
                             std::size_t index) {
  using Lane = hn::TFromD<D>;
  if constexpr (sizeof(Lane) == sizeof(float)) {
    if (is_half(dtype)) {
      hn::StoreU(dtype == DType::kFloat16 ? narrow_float16(d, values) : narrow_bfloat16(d, values),
                 HalfBits<D>(), reinterpret_cast<std::uint16_t*>(array) + index);
      return;
    }
  }
  if constexpr (hn::MaxLanes(D()) == 1) {
    const Lane value = hn::GetLane(canonical_nans(d, values));
    std::memcpy(array + index * sizeof value, &value, sizeof value);
  } else {
    hn::StoreU(canonical_nans(d, values), d, reinterpret_cast<Lane*>(array) + index);
  }
}

}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

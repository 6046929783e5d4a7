// How an encoding kernel reads vectors of a gradient and its residual, and writes the new residual.

// Highway compiles this header once for each target, so the guard toggles.
#if defined(GRADWIRE_COMPRESSION_CORRECTED_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef GRADWIRE_COMPRESSION_CORRECTED_INL
#undef GRADWIRE_COMPRESSION_CORRECTED_INL
#else
#define GRADWIRE_COMPRESSION_CORRECTED_INL
#endif

#include "common/half-inl.hpp"
#include "compression/cpu/kernels.hpp"

#include <hwy/cache_control.h>

HWY_BEFORE_NAMESPACE();
namespace gradwire::HWY_NAMESPACE {

using Floats = hn::ScalableTag<float>;
inline constexpr Floats kD;
inline constexpr std::size_t kLanes = hn::MaxLanes(kD);

/// A plain store into a second array would first fetch the old contents, a third more traffic.
/// Nothing reads the new residual before the next step, so it may as well pass the cache by.
HWY_INLINE bool streams_residual(const Gradient& run) {
  const auto [before, after] = run.residual;
  return after != before && reinterpret_cast<std::uintptr_t>(after) % kCacheLineBytes == 0;
}

/// The processor's own prefetcher stops at the end of each page.
HWY_INLINE void prefetch_word(const Gradient& run, std::size_t first) {
  constexpr std::size_t kAheadElements = 512;
  constexpr std::size_t kLineElements = kCacheLineBytes / sizeof(float);
  const std::size_t element_bytes = is_half(run.dtype) ? 2 : 4;
  const auto [before, after] = run.residual;
  for (std::size_t i = 0; i < kPlaneWordBits; i += kLineElements) {
    hwy::Prefetch(run.data + (first + i + kAheadElements) * element_bytes);
    if (before != nullptr) hwy::Prefetch(before + first + i + kAheadElements);
    if (after != before && !streams_residual(run))
      hwy::Prefetch(after + first + i + kAheadElements);
  }
}

HWY_INLINE void store_residual(hn::Vec<Floats> kept, const Gradient& run, std::size_t index) {
  if (run.residual.after == nullptr) return;
  if (streams_residual(run)) return hn::Stream(kept, kD, run.residual.after + index);
  hn::StoreU(kept, kD, run.residual.after + index);
}

/// A vector of elements before encoding.
struct Corrected {
  HWY_INLINE Corrected(const Gradient& run, std::size_t index)
      : residual(run.residual.before == nullptr ? hn::Zero(kD)
                                                : hn::LoadU(kD, run.residual.before + index)),
        x(hn::Add(residual,
                  hn::Mul(hn::Set(kD, run.prescale), load_floats(kD, run.dtype, run.data, index)))),
        finite(hn::Le(hn::Abs(x), hn::Set(kD, std::numeric_limits<float>::max()))) {}

  HWY_INLINE void keep(hn::Vec<Floats> unsent, const Gradient& run, std::size_t index) const {
    store_residual(hn::IfThenElse(finite, unsent, residual), run, index);
  }

  hn::Vec<Floats> residual;
  hn::Vec<Floats> x;
  hn::Mask<Floats> finite;
};

}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

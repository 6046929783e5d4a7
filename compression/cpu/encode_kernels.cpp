// The passes that read a gradient and update its residual. Both work on one plane word of elements
// at a time, and leave the rest of a run to the per-element functions.
#include "common/simd.hpp"
#include "compression/cpu/block_io.hpp"
#include "compression/cpu/kernels.hpp"
#include "compression/format/two_bit.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compression/cpu/encode_kernels.cpp"
#include <hwy/foreach_target.h>

#include "compression/cpu/corrected-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace gradwire::HWY_NAMESPACE {
namespace {

HWY_INLINE PlaneWord bits_of(hn::Mask<Floats> mask) {
  PlaneWord word = 0;
  hn::StoreMaskBits(kD, mask, reinterpret_cast<std::uint8_t*>(&word));
  return word;
}

// Kernels take a Gradient by value: a store through std::byte* could change one behind a reference.

void quantize_kernel(const Gradient run, float threshold, std::byte* planes) {
  const auto step = hn::Set(kD, threshold);
  std::byte* const high_plane = planes + plane_bytes(run.count);
  for (std::size_t first = 0; first < run.count; first += kPlaneWordBits) {
    PlaneWord low = 0;
    PlaneWord high = 0;
    if (first + kPlaneWordBits <= run.count) {
      prefetch_word(run, first);
#pragma GCC unroll 4
      for (std::size_t bit = 0; bit < kPlaneWordBits; bit += kLanes) {
        const Corrected in(run, first + bit);
        const auto large = hn::Ge(hn::Abs(in.x), step);
        const auto sent = hn::IfThenElseZero(large, hn::CopySignToAbs(step, in.x));
        in.keep(hn::Sub(in.x, sent), run, first + bit);
        low |= bits_of(hn::And(large, in.finite)) << bit;
        high |= bits_of(hn::Or(hn::Le(in.x, hn::Neg(step)), hn::Not(in.finite))) << bit;
      }
    } else {
      for (std::size_t i = first; i < run.count; ++i) {
        const float x = x_of(run, i);
        const TwoBits level = quantize(x, threshold);
        keep_unsent(run, i, x, level.sent);
        low |= PlaneWord{level.low} << (i - first);
        high |= PlaneWord{level.high} << (i - first);
      }
    }
    store_at(planes, first / kPlaneWordBits, low);
    store_at(high_plane, first / kPlaneWordBits, high);
  }
  if (streams_residual(run)) hwy::FlushStream();
}

/// Appends the positions of the set bits. A loop that ended with the last of them would be
/// mispredicted on most words, so this writes a few at a time, wanted or not.
HWY_INLINE std::uint16_t* append_positions(PlaneWord word, std::size_t first, std::uint16_t* out) {
  std::uint16_t* const end = out + hwy::PopCount(word);
  do {
    for (int i = 0; i < 3; ++i) {
      *out++ = static_cast<std::uint16_t>(first + std::countr_zero(word));
      word &= word - 1;
    }
  } while (word != 0);
  return end;
}

void pick_kernel(const Gradient tile, std::uint32_t least_magnitude, Picked picked, Picks& picks) {
  const hn::RebindToSigned<Floats> di;
  const auto too_small = hn::Set(di, static_cast<std::int32_t>(least_magnitude - 1));
  const auto sent_bits = hn::BitCast(kD, hn::Set(di, picked == Picked::kSent ? -1 : 0));
  std::uint16_t* out = picks.positions.data();
  std::size_t first = 0;
  for (; first + kPlaneWordBits <= tile.count; first += kPlaneWordBits) {
    prefetch_word(tile, first);
    PlaneWord word = 0;
#pragma GCC unroll 4
    for (std::size_t bit = 0; bit < kPlaneWordBits; bit += kLanes) {
      const Corrected in(tile, first + bit);
      const auto large = hn::RebindMask(kD, hn::Gt(hn::BitCast(di, hn::Abs(in.x)), too_small));
      const auto value = hn::IfThenElseZero(large, in.x);
      hn::Store(value, kD, picks.x.data() + first + bit);
      in.keep(hn::Sub(in.x, hn::And(value, sent_bits)), tile, first + bit);
      word |= bits_of(large) << bit;
    }
    out = append_positions(word, first, out);
  }
  for (std::size_t i = first; i < tile.count; ++i) {
    const float x = x_of(tile, i);
    const bool large = magnitude_bits(x) >= least_magnitude;
    picks.x[i] = large ? x : 0;
    keep_unsent(tile, i, x, picked == Picked::kSent ? picks.x[i] : 0);
    if (large) *out++ = static_cast<std::uint16_t>(i);
  }
  picks.elements = tile.count;
  picks.count = static_cast<std::size_t>(out - picks.positions.data());
}

}  // namespace
}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire {

HWY_EXPORT(quantize_kernel);
HWY_EXPORT(pick_kernel);

void quantize_run(const Gradient& run, float threshold, std::byte* planes) {
  HWY_DYNAMIC_DISPATCH(quantize_kernel)(run, threshold, planes);
}

void pick(const Gradient& tile, std::uint32_t least_magnitude, Picked picked, Picks& picks) {
  HWY_DYNAMIC_DISPATCH(pick_kernel)(tile, least_magnitude, picked, picks);
}

void finish_picking(const Gradient& gradient) {
  if (gradient.residual.after != gradient.residual.before) hwy::FlushStream();
}

}  // namespace gradwire
#endif

// The passes of the integer codecs. Both take a group at a time, which stays in registers.
#include <algorithm>

#include "common/simd.hpp"
#include "compression/cpu/kernels.hpp"
#include "compression/format/integers.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compression/cpu/integer_kernels.cpp"
#include <hwy/foreach_target.h>

#include "compression/cpu/corrected-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace gradwire::HWY_NAMESPACE {
namespace {

constexpr std::size_t kVectors = kScaleGroup / kLanes;
constexpr hn::RebindToSigned<Floats> kWords;
constexpr hn::Rebind<std::uint8_t, Floats> kBytes;

/// Writes the levels of the whole group that begins at `first`, and returns its scale.
template <unsigned kBits>
HWY_INLINE std::uint16_t round_group(const Gradient& run, std::size_t first, std::byte* levels) {
  std::array<hn::Vec<Floats>, kVectors> x;
  auto lowest = hn::Zero(kD);
  auto highest = hn::Zero(kD);
  auto fits = hn::Eq(lowest, highest);
#pragma GCC unroll 8
  for (std::size_t v = 0; v < kVectors; ++v) {
    x[v] = Corrected(run, first + v * kLanes).x;
    lowest = hn::Min(lowest, x[v]);
    highest = hn::Max(highest, x[v]);
    fits = hn::And(fits, hn::Le(hn::Abs(x[v]), hn::Set(kD, kLargestRounded)));
  }
  if (!hn::AllTrue(kD, fits)) {
    for (std::size_t i = first; i < first + kScaleGroup; ++i) keep_unsent(run, i, HUGE_VALF, 0);
    std::memset(levels, 0, kScaleGroup * kBits / 8);
    return group_scale(0, HUGE_VALF, kBits);
  }
  const std::uint16_t scale_bits = group_scale(hn::GetLane(hn::MinOfLanes(kD, lowest)),
                                               hn::GetLane(hn::MaxOfLanes(kD, highest)), kBits);
  const float scale = bfloat16_to_float(scale_bits);
  const auto inverse = hn::Set(kD, inverse_of_scale(scale));
  const auto rounder = hn::Set(kD, kRounder);
  const auto top = hn::Set(kD, kRounder + level_bias(kBits) - 1);
  const auto bottom = hn::BitCast(kWords, hn::Set(kD, kRounder - level_bias(kBits)));

  constexpr std::size_t kPacked = kVectors * kBits / 8;
  std::array<hn::Vec<decltype(kWords)>, kPacked> packed;
#pragma GCC unroll 8
  for (std::size_t v = 0; v < kVectors; ++v) {
    const auto shifted = hn::Min(hn::Add(hn::Mul(x[v], inverse), rounder), top);
    const auto sent = hn::Mul(hn::Sub(shifted, rounder), hn::Set(kD, scale));
    store_residual(hn::Sub(x[v], sent), run, first + v * kLanes);
    const auto biased = hn::Sub(hn::BitCast(kWords, shifted), bottom);
    packed[v % kPacked] =
        v < kPacked ? biased
                    : hn::Or(packed[v % kPacked],
                             hn::ShiftLeftSame(biased, static_cast<int>(v / kPacked * kBits)));
  }
  for (std::size_t v = 0; v < kPacked; ++v) {
    std::array<std::uint8_t, kLanes> bytes;
    hn::StoreU(hn::DemoteTo(kBytes, packed[v]), kBytes, bytes.data());
    std::memcpy(levels + v * kLanes, bytes.data(), kLanes);
  }
  return scale_bits;
}

template <unsigned kBits>
void round_groups(const Gradient run, std::byte* levels, std::byte* scales) {
  constexpr std::size_t kGroupBytes = kScaleGroup * kBits / 8;
  const std::size_t whole = run.count / kScaleGroup;
  for (std::size_t group = 0; group < whole; ++group) {
    prefetch_word(run, group * kScaleGroup);
    store_at(scales, group,
             round_group<kBits>(run, group * kScaleGroup, levels + group * kGroupBytes));
  }
  if (streams_residual(run)) hwy::FlushStream();
  const Gradient rest = part_of(run, whole * kScaleGroup, run.count % kScaleGroup);
  if (rest.count == 0) return;

  // The last group goes through copies that are padded with zeros.
  std::array<std::byte, kScaleGroup * sizeof(float)> data{};
  std::array<float, kScaleGroup> residual{};
  std::memcpy(data.data(), rest.data, rest.count * size_of(rest.dtype));
  for (std::size_t i = 0; i < rest.count; ++i) residual[i] = residual_of(rest, i);
  const Gradient padded{data.data(), rest.dtype, kScaleGroup, rest.prescale,
                        Feedback::in_place(residual.data())};
  store_at(scales, whole, round_group<kBits>(padded, 0, levels + whole * kGroupBytes));
  if (rest.residual.after != nullptr) std::copy_n(residual.data(), rest.count, rest.residual.after);
}

template <unsigned kBits>
void add_groups(const std::byte* levels, const std::byte* scales, std::size_t groups, float* sums) {
  constexpr std::size_t kPacked = kVectors * kBits / 8;
  const auto mask = hn::Set(kWords, (1 << kBits) - 1);
  const auto bias = hn::Set(kWords, 1 << (kBits - 1));
  for (std::size_t group = 0; group < groups; ++group, sums += kScaleGroup) {
    const auto scale = hn::Set(kD, bfloat16_to_float(load_at<std::uint16_t>(scales, group)));
#pragma GCC unroll 4
    for (std::size_t v = 0; v < kPacked; ++v, levels += kLanes) {
      auto packed =
          hn::PromoteTo(kWords, hn::LoadU(kBytes, reinterpret_cast<const std::uint8_t*>(levels)));
#pragma GCC unroll 4
      for (std::size_t place = v; place < kVectors; place += kPacked) {
        const auto level = hn::ConvertTo(kD, hn::Sub(hn::And(packed, mask), bias));
        float* const sum = sums + place * kLanes;
        hn::StoreU(hn::Add(hn::LoadU(kD, sum), hn::Mul(level, scale)), kD, sum);
        packed = hn::ShiftRight<kBits>(packed);
      }
    }
  }
}

void round_kernel(const Gradient run, unsigned bits, std::byte* levels, std::byte* scales) {
  if (bits == 8) return round_groups<8>(run, levels, scales);
  if (bits == 4) return round_groups<4>(run, levels, scales);
  round_groups<2>(run, levels, scales);
}

void add_kernel(const std::byte* levels, const std::byte* scales, unsigned bits, std::size_t groups,
                float* sums) {
  if (bits == 8) return add_groups<8>(levels, scales, groups, sums);
  if (bits == 4) return add_groups<4>(levels, scales, groups, sums);
  add_groups<2>(levels, scales, groups, sums);
}

}  // namespace
}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire {

HWY_EXPORT(round_kernel);
HWY_EXPORT(add_kernel);

void round_to_integers(const Gradient& run, unsigned bits, std::byte* levels, std::byte* scales) {
  HWY_DYNAMIC_DISPATCH(round_kernel)(run, bits, levels, scales);
}

void add_integers(const std::byte* levels, const std::byte* scales, unsigned bits,
                  std::size_t groups, float* sums) {
  HWY_DYNAMIC_DISPATCH(add_kernel)(levels, scales, bits, groups, sums);
}

}  // namespace gradwire
#endif

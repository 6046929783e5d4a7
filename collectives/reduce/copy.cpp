#include "collectives/reduce/copy.hpp"

#include <hwy/cache_control.h>

#include <cstdint>
#include <cstring>

#include "common/prefetch.hpp"
#include "common/simd.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collectives/reduce/copy.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradwire::HWY_NAMESPACE {
namespace {

template <CopyTarget kTo>
HWY_INLINE void copy_line(const std::byte* from, std::byte* to) {
  namespace simd = hwy::HWY_NAMESPACE;
  const simd::CappedTag<std::uint8_t, kCacheLineBytes> d;
  if constexpr (kTo == CopyTarget::kCache) prefetch_ahead_to_write(to);
  for (std::size_t i = 0; i < kCacheLineBytes; i += simd::Lanes(d)) {
    const auto values = simd::LoadU(d, reinterpret_cast<const std::uint8_t*>(from + i));
    if constexpr (kTo == CopyTarget::kCache) {
      simd::StoreU(values, d, reinterpret_cast<std::uint8_t*>(to + i));
    } else {
      simd::Stream(values, d, reinterpret_cast<std::uint8_t*>(to + i));
    }
  }
}

template <CopyTarget kTo>
void copy_lines_to(const std::byte* from, std::byte* to, std::size_t bytes) {
  for (std::size_t line = 0; line < bytes; line += kCacheLineBytes) {
    __builtin_prefetch(from + line + 2 * kPrefetchAheadBytes, 0, 2);
    copy_line<kTo>(from + line, to + line);
  }
  if constexpr (kTo == CopyTarget::kMemory) hwy::FlushStream();
}

template <CopyTarget kTo>
void relay_lines_to(const std::byte* from, std::byte* cell, std::byte* to, std::size_t bytes) {
  for (std::size_t line = 0; line < bytes; line += kCacheLineBytes) {
    __builtin_prefetch(from + line + 2 * kPrefetchAheadBytes, 0);
    copy_line<kTo>(cell + line, to + line);
    copy_line<CopyTarget::kCache>(from + line, cell + line);
  }
  if constexpr (kTo == CopyTarget::kMemory) hwy::FlushStream();
}

bool can_bypass_cache(const std::byte* to, CopyTarget target) {
  return target == CopyTarget::kMemory &&
         reinterpret_cast<std::uintptr_t>(to) % kCacheLineBytes == 0;
}

void copy_lines(const std::byte* from, std::byte* to, std::size_t bytes, CopyTarget target) {
  if (can_bypass_cache(to, target)) return copy_lines_to<CopyTarget::kMemory>(from, to, bytes);
  copy_lines_to<CopyTarget::kCache>(from, to, bytes);
}

void relay_lines(const std::byte* from, std::byte* cell, std::byte* to, std::size_t bytes,
                 CopyTarget target) {
  if (can_bypass_cache(to, target)) {
    return relay_lines_to<CopyTarget::kMemory>(from, cell, to, bytes);
  }
  relay_lines_to<CopyTarget::kCache>(from, cell, to, bytes);
}

}  // namespace
}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire {

HWY_EXPORT(copy_lines);
HWY_EXPORT(relay_lines);

void copy_across_cores(ConstBytes from, std::byte* to, CopyTarget target) {
  const std::size_t whole = from.size() / kCacheLineBytes * kCacheLineBytes;
  if (whole > 0) HWY_DYNAMIC_DISPATCH(copy_lines)(from.data(), to, whole, target);
  if (whole < from.size()) std::memcpy(to + whole, from.data() + whole, from.size() - whole);
}

void relay_across_cores(ConstBytes from, std::byte* cell, Bytes to, CopyTarget target) {
  const std::size_t both = from.size() / kCacheLineBytes * kCacheLineBytes;
  if (both > 0) HWY_DYNAMIC_DISPATCH(relay_lines)(from.data(), cell, to.data(), both, target);
  copy_across_cores({cell + both, to.size() - both}, to.data() + both, target);
  copy_across_cores(from.subspan(both), cell + both);
}

}  // namespace gradwire
#endif

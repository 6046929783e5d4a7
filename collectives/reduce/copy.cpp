#include "collectives/reduce/copy.hpp"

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

void copy_lines(const std::byte* from, std::byte* to, std::size_t bytes) {
  namespace simd = hwy::HWY_NAMESPACE;
  const simd::CappedTag<std::uint8_t, kCacheLineBytes> d;
  for (std::size_t line = 0; line < bytes; line += kCacheLineBytes) {
    __builtin_prefetch(from + line + 2 * kPrefetchAheadBytes, 0, 2);
    prefetch_ahead_to_write(to + line);
    for (std::size_t i = 0; i < kCacheLineBytes; i += simd::Lanes(d)) {
      simd::StoreU(simd::LoadU(d, reinterpret_cast<const std::uint8_t*>(from + line + i)), d,
                   reinterpret_cast<std::uint8_t*>(to + line + i));
    }
  }
}

}  // namespace
}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire {

HWY_EXPORT(copy_lines);

void copy_across_cores(ConstBytes from, std::byte* to) {
  const std::size_t whole = from.size() / kCacheLineBytes * kCacheLineBytes;
  if (whole > 0) HWY_DYNAMIC_DISPATCH(copy_lines)(from.data(), to, whole);
  if (whole < from.size()) std::memcpy(to + whole, from.data() + whole, from.size() - whole);
}

}  // namespace gradwire
#endif

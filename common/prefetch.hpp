// Asking for cache lines early. The hardware does so for plain reads within a page, but neither
// across pages nor for a line that another core holds and this one is about to write.
#pragma once

#include <cstddef>

#include "common/memory.hpp"

namespace gradwire {

inline constexpr std::size_t kPrefetchAheadBytes = 1024;

// A prefetch never faults, so these may look past the end of a buffer.

inline void prefetch_ahead_to_read(const std::byte* at) {
  __builtin_prefetch(at + kPrefetchAheadBytes, 0);
}

inline void prefetch_ahead_to_write(const std::byte* at) {
#if defined(__x86_64__)
  // The builtin needs a -m flag to emit this, though every x86-64 processor accepts it.
  asm("prefetchw %c1(%0)" : : "r"(at), "i"(kPrefetchAheadBytes));
#else
  __builtin_prefetch(at + kPrefetchAheadBytes, 1);
#endif
}

}  // namespace gradwire

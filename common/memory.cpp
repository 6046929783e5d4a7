#include "common/memory.hpp"

#include <sys/mman.h>

#include <cstddef>

namespace gradwire {

Memory allocate_bytes(std::size_t bytes) {
  constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;
  constexpr std::size_t kLeast = alignof(std::max_align_t);
  void* memory = nullptr;
  if (bytes < 4 * kCacheLineBytes) {
    memory = std::aligned_alloc(kLeast, round_up(bytes + 1, kLeast));
  } else if (bytes < 2 * kHugePageBytes) {
    memory = std::aligned_alloc(kCacheLineBytes, round_up(bytes, kCacheLineBytes));
  } else {
    // Faulting in a fresh result page by page takes longer than reducing it.
    memory = std::aligned_alloc(kHugePageBytes, round_up(bytes, kHugePageBytes));
    if (memory != nullptr) madvise(memory, bytes / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
  }
  if (memory == nullptr) throw AllocationFailure(bytes);
  return Memory(static_cast<std::byte*>(memory));
}

}  // namespace gradwire

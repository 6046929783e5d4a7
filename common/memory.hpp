// Raw memory for tensors and buffers.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>
#include <span>

namespace gradwire {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

inline constexpr std::size_t kCacheLineBytes = 64;

struct FreeMemory {
  void operator()(void* memory) const { std::free(memory); }
};
using Memory = std::unique_ptr<std::byte, FreeMemory>;

/// What allocate_bytes throws.
struct AllocationFailure : std::bad_alloc {
  explicit AllocationFailure(std::size_t wanted) : bytes(wanted) {}
  std::size_t bytes;
};

/// Uninitialised and never null. Aligned to a cache line, unless smaller than a few of them.
Memory allocate_bytes(std::size_t bytes);

constexpr std::size_t divide_up(std::size_t value, std::size_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr std::size_t round_up(std::size_t value, std::size_t multiple) {
  return divide_up(value, multiple) * multiple;
}

}  // namespace gradwire

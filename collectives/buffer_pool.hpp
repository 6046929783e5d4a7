// Recycles scratch buffers, so that the steady state neither maps memory nor faults it in.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <utility>
#include <vector>

#include "common/memory.hpp"

namespace gradwire {

class BufferPool {
 public:
  struct Buffer {
    Memory memory;
    std::size_t size_class;  // it holds 2^size_class bytes
  };

  Buffer take(std::size_t bytes) {
    const std::size_t size_class = std::bit_width(std::max(bytes, kCacheLineBytes) - 1);
    std::vector<Memory>& spare = spare_[size_class];
    if (spare.empty()) return {allocate_bytes(std::size_t{1} << size_class), size_class};
    Buffer buffer{std::move(spare.back()), size_class};
    spare.pop_back();
    spare_bytes_ -= std::size_t{1} << size_class;
    return buffer;
  }

  void give_back(Buffer buffer) noexcept {
    const std::size_t bytes = std::size_t{1} << buffer.size_class;
    // Starting over, rather than refusing this buffer, lets the pool follow a change of slice size.
    if (spare_bytes_ + bytes > kMaxSpareBytes) *this = {};
    try {
      spare_[buffer.size_class].push_back(std::move(buffer.memory));
      spare_bytes_ += bytes;
    } catch (const std::bad_alloc&) {
      *this = {};  // with memory so short, none is spare
    }
  }

 private:
  static constexpr std::size_t kMaxSpareBytes = std::size_t{48} << 20;

  std::array<std::vector<Memory>, 64> spare_;
  std::size_t spare_bytes_ = 0;
};

}  // namespace gradwire

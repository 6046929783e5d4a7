// Checked access to a block's header, and to numbers at any alignment.
#pragma once

#include <cstring>

#include "compression/format/block.hpp"
#include "gradwire/error.hpp"

namespace gradwire {

inline void require_block(bool well_formed) {
  if (!well_formed) {
    throw TransportError(
        "a compressed block is truncated or corrupt: check that every host runs the same build of "
        "gradwire");
  }
}

template <class T>
T load_at(const std::byte* array, std::size_t index) {
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void store_at(std::byte* array, std::size_t index, T value) {
  std::memcpy(array + index * sizeof(T), &value, sizeof(T));
}

inline BlockHeader read_header(ConstBytes block) {
  require_block(block.size() >= kBlockHeaderBytes);
  return BlockHeader::unpack(load_at<std::uint64_t>(block.data(), 0));
}

/// Begins a block of `bytes` in all, and returns the address after its header. A merged block's
/// length follows from its parts' headers, so too little room means that one of those is corrupt.
inline std::byte* write_header(Bytes block, BlockHeader header, std::size_t bytes) {
  require_block(bytes <= block.size());
  store_at(block.data(), 0, header.pack());
  return block.data() + kBlockHeaderBytes;
}

}  // namespace gradwire

// The blocks that a decoding kernel adds up. A kernel cannot throw, so it raises a flag for a
// corrupt block, and reads no further than the block's room.
#pragma once

#include "compression/cuda/values.hpp"
#include "compression/format/integers.hpp"
#include "compression/format/sparse.hpp"
#include "compression/format/two_bit.hpp"

namespace gradwire::gpu {

/// The length of the block of `count` elements that `header` opens; SIZE_MAX if it opens none.
constexpr std::size_t block_bytes(BlockHeader header, std::size_t count) {
  if (header.form == BlockForm::kEntries) return EntriesLayout(count, header.number).bytes;
  if (header.form == BlockForm::kPlanes && header.number <= kMaxSummedRanks) {
    return two_bit_block_bytes(count, header.number);
  }
  if (header.form == BlockForm::kIntegers && header.number <= 8) {
    return IntegersLayout(count, static_cast<unsigned>(header.number)).bytes;
  }
  if (header.number != 0) return SIZE_MAX;
  if (header.form == BlockForm::kFloats) return float_block_bytes(count);
  const bool halves =
      header.form == BlockForm::kHalves || header.form == BlockForm::kFinishedHalves;
  return halves ? half_block_bytes(count) : SIZE_MAX;
}

GRADWIRE_HOST_DEVICE BlockHeader header_of(const std::byte* block) {
  return BlockHeader::unpack(load<std::uint64_t>(block, 0));
}

GRADWIRE_HOST_DEVICE void set_header(std::byte* block, BlockHeader header) {
  store(block, 0, header.pack());
}

struct Terms {
  const std::byte* first = nullptr;
  std::size_t stride_bytes = 0;
  std::size_t room_bytes = 0;
  std::uint32_t blocks = 0;
  /// The elements of each.
  std::size_t count = 0;
  std::uint32_t* corrupt = nullptr;

  [[nodiscard]] constexpr const std::byte* block(std::uint32_t index) const {
    return first + index * stride_bytes;
  }
  /// One with no form if the block would not fit its room.
  [[nodiscard]] GRADWIRE_HOST_DEVICE BlockHeader header(std::uint32_t index) const {
    const BlockHeader found = header_of(block(index));
    return block_bytes(found, count) <= room_bytes ? found : BlockHeader{};
  }
  GRADWIRE_HOST_DEVICE void refuse() const { *corrupt = 1; }
};

/// Where a finished sum goes.
struct Result {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Finish finish{};
};

}  // namespace gradwire::gpu

// The kernels that move elements: into and out of a fused buffer, between strides, and to the host.
#pragma once

#include "compression/cuda/terms.hpp"
#include "gradwire/limits.hpp"

namespace gradwire::gpu {

/// to = scale * (from / divisor), by the rules of collectives/reduce. A batch of them packs, scales
/// or unpacks a slice. The types are both floating-point or both not, and float64 stays float64.
struct Convert {
  /// If null, `to` is filled with `filler`.
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  std::size_t count = 0;
  DType from_type = DType::kUInt8;
  DType to_type = DType::kUInt8;
  std::int32_t divisor = 1;
  double scale = 1;
  /// The bits of one element of `to_type`.
  std::int64_t filler = 0;

  [[nodiscard]] std::size_t tiles() const { return divide_up(count, kTile); }

  [[nodiscard]] GRADWIRE_HOST_DEVICE std::int64_t read_integer(std::size_t index) const {
    if (from_type == DType::kInt64) return load<std::int64_t>(from, index);
    if (from_type == DType::kInt32) return load<std::int32_t>(from, index);
    if (from_type == DType::kInt16) return load<std::int16_t>(from, index);
    if (from_type == DType::kInt8) return load<std::int8_t>(from, index);
    const std::uint8_t byte = load<std::uint8_t>(from, index);
    return from_type == DType::kBool && byte != 0 ? 1 : byte;
  }

  GRADWIRE_HOST_DEVICE void write_bits(std::size_t index, std::int64_t bits) const {
    if (size_of(to_type) == 8) return store(to, index, bits);
    if (size_of(to_type) == 4) return store(to, index, static_cast<std::uint32_t>(bits));
    if (size_of(to_type) == 2) return store(to, index, static_cast<std::uint16_t>(bits));
    store(to, index, static_cast<std::uint8_t>(bits));
  }

  GRADWIRE_HOST_DEVICE void convert_one(std::size_t index) const {
    if (from == nullptr) return write_bits(index, filler);
    if (from_type == DType::kFloat64) {
      return store(to, index, scale * (load<double>(from, index) / divisor));
    }
    const std::int64_t value = read_integer(index);
    write_bits(index, divisor == 1 ? value : value / divisor - (value % divisor < 0 ? 1 : 0));
  }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    team.each([&](unsigned thread) {
      if (from != nullptr && (from_type == DType::kFloat32 || is_half(from_type))) {
        const Place place(tile, thread, count);
        Values values = load_values(from, from_type, place);
        finish_values(values, {divisor, static_cast<float>(scale)});
        return store_values(values, to, to_type, place);
      }
      const std::size_t end = lesser(count, (tile + 1) * kTile);
      for (std::size_t i = tile * kTile + thread; i < end; i += kThreads) convert_one(i);
    });
  }
};

/// A Convert that leaves every bit as it is.
inline Convert copy_of(const std::byte* from, std::byte* to, std::size_t bytes) {
  const auto all = reinterpret_cast<std::uintptr_t>(from) | reinterpret_cast<std::uintptr_t>(to) |
                   static_cast<std::uintptr_t>(bytes);
  const DType word = all % 8 == 0 ? DType::kInt64 : all % 4 == 0 ? DType::kInt32 : DType::kUInt8;
  return {from, to, bytes / size_of(word), word, word};
}

/// Copies between a strided tensor and a dense one.
struct Restride {
  std::byte* strided = nullptr;
  std::byte* dense = nullptr;
  bool to_dense = true;
  unsigned element_bytes = 0;
  unsigned dimensions = 0;
  std::size_t count = 0;
  std::array<std::int64_t, kMaxDimensions> shape{};
  std::array<std::int64_t, kMaxDimensions> strides{};

  [[nodiscard]] std::size_t tiles() const { return divide_up(count, kTile); }

  GRADWIRE_HOST_DEVICE void copy_one(std::size_t index) const {
    auto rest = static_cast<std::int64_t>(index);
    std::int64_t offset = 0;
    for (unsigned i = dimensions; i-- > 0; rest /= shape[i]) offset += rest % shape[i] * strides[i];
    std::byte* const spread = strided + offset * element_bytes;
    std::byte* const packed = dense + index * element_bytes;
    const std::byte* const from = to_dense ? spread : packed;
    std::byte* const to = to_dense ? packed : spread;
    if (element_bytes == 8) return store(to, 0, load<std::uint64_t>(from, 0));
    if (element_bytes == 4) return store(to, 0, load<std::uint32_t>(from, 0));
    if (element_bytes == 2) return store(to, 0, load<std::uint16_t>(from, 0));
    *to = *from;
  }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    team.each([&](unsigned thread) {
      const std::size_t end = lesser(count, (tile + 1) * kTile);
      for (std::size_t i = tile * kTile + thread; i < end; i += kThreads) copy_one(i);
    });
  }
};

/// Takes `after` back towards `before`, to `weight` of the way between them. Both are float32.
struct Interpolate {
  /// If null, zeros.
  const float* before = nullptr;
  float* after = nullptr;
  std::size_t count = 0;
  float weight = 1;

  [[nodiscard]] std::size_t tiles() const { return divide_up(count, kTile); }

  GRADWIRE_HOST_DEVICE void move_one(std::size_t index) const {
    const float start = before == nullptr ? 0 : before[index];
    after[index] = start + weight * (after[index] - start);
  }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    team.each([&](unsigned thread) {
      const std::size_t end = lesser(count, (tile + 1) * kTile);
      for (std::size_t i = tile * kTile + thread; i < end; i += kThreads) move_one(i);
    });
  }
};

/// Copies a block, but not the rest of its room: only the device knows how long it is.
struct CopyBlock {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  std::size_t count = 0;
  /// Both rooms are whole 8-byte words.
  std::size_t room_bytes = 0;

  [[nodiscard]] std::size_t tiles() const { return divide_up(room_bytes / 8, kTile); }

  template <class Team>
  GRADWIRE_HOST_DEVICE void operator()(std::size_t tile, Team& team) const {
    const std::size_t words = divide_up(block_bytes(header_of(from), count), 8);
    team.each([&](unsigned thread) {
      const std::size_t end = lesser(words, (tile + 1) * kTile);
      for (std::size_t i = tile * kTile + thread; i < end; i += kThreads) {
        store(to, i, load<std::uint64_t>(from, i));
      }
    });
  }
};

}  // namespace gradwire::gpu

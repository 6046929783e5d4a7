// The loops of the CPU codecs that touch every element, each compiled for every SIMD level. They
// give the bits of the per-element functions under format/.
#pragma once

#include <array>

#include "compression/cpu/block_io.hpp"
#include "compression/format/two_bit.hpp"

namespace gradwire {

/// Elements [offset, offset + count) of `gradient`.
inline Gradient part_of(const Gradient& gradient, std::size_t offset, std::size_t count) {
  const auto [before, after] = gradient.residual;
  return {
      gradient.data + offset * size_of(gradient.dtype),
      gradient.dtype,
      count,
      gradient.prescale,
      {before == nullptr ? nullptr : before + offset, after == nullptr ? nullptr : after + offset}};
}

inline float residual_of(const Gradient& gradient, std::size_t index) {
  return gradient.residual.before == nullptr ? 0 : gradient.residual.before[index];
}

inline float x_of(const Gradient& gradient, std::size_t index) {
  return corrected(residual_of(gradient, index), gradient.prescale,
                   load_float(gradient.dtype, gradient.data, index));
}

inline void keep_unsent(const Gradient& gradient, std::size_t index, float x, float sent) {
  if (gradient.residual.after == nullptr) return;
  gradient.residual.after[index] = next_residual(residual_of(gradient, index), x, sent);
}

/// Writes the two planes of `run`, and updates its residual.
void quantize_run(const Gradient& run, float threshold, std::byte* planes);

/// Writes the levels and scales of `run`, as format/integers.hpp has them, and updates its
/// residual.
void round_to_integers(const Gradient& run, unsigned bits, std::byte* levels, std::byte* scales);
/// Adds what whole groups stand for to `sums`.
void add_integers(const std::byte* levels, const std::byte* scales, unsigned bits,
                  std::size_t groups, float* sums);

/// The elements that a codec works on at a time, so that its scratch data stay in the L1 cache.
inline constexpr std::size_t kTileElements = 2048;

/// The elements of a tile that reach some magnitude.
struct Picks {
  /// How many elements the tile has, and how many of them were picked.
  std::size_t elements = 0;
  std::size_t count = 0;
  /// The first `count` hold the positions, in order. The kernel scribbles a little past them.
  std::array<std::uint16_t, kTileElements + 4> positions;
  /// By position: the x of the picked elements, and +0 for the others.
  alignas(kCacheLineBytes) std::array<float, kTileElements> x;

  [[nodiscard]] std::span<const std::uint16_t> picked() const { return {positions.data(), count}; }
};

/// Whether picked elements leave the residual at once, or stay in it until some are chosen.
enum class Picked : bool { kCandidates, kSent };

/// Finds the elements of `tile` whose magnitude_bits are `least_magnitude` or more, and updates
/// the residual.
void pick(const Gradient& tile, std::uint32_t least_magnitude, Picked picked, Picks& picks);
/// Call it after the last tile: until then, another thread might not see all of the new residual.
void finish_picking(const Gradient& gradient);

/// Where a sum goes, and what happens to it on the way.
struct Destination {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Finish finish{};
  /// A type that the finished sum is rounded to before it becomes `dtype`.
  DType precision = DType::kFloat32;
};

struct FloatArray {
  const std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
};

/// Adds `terms` left to right, in float32.
void sum_arrays(std::span<const FloatArray> terms, std::size_t count, const Destination& to);

/// Bit planes that begin `stride_bytes` apart.
template <class Byte>
struct PlanesOf {
  Byte* data = nullptr;
  std::size_t count = 0;
  std::size_t stride_bytes = 0;

  [[nodiscard]] Byte* address(std::size_t plane, std::size_t word) const {
    return data + plane * stride_bytes + word * sizeof(PlaneWord);
  }
};
using Planes = PlanesOf<const std::byte>;

/// Adds the levels in `words` words of one or more `terms`, from `first_word` on, and writes them
/// to the start of `sum`, which has as many planes as any term or more.
void add_planes(std::span<const Planes> terms, std::size_t first_word, std::size_t words,
                const PlanesOf<std::byte>& sum);

/// Turns `count` levels, in two planes or more, into multiples of `threshold`.
void dequantize_run(const Planes& planes, std::size_t count, float threshold,
                    const Destination& to);

}  // namespace gradwire

// The 2-bit codec. Blocks are added as bit planes, and only the final sum becomes floats.
#include <algorithm>
#include <vector>

#include "compression/cpu/codecs.hpp"
#include "compression/cpu/kernels.hpp"

namespace gradwire {
namespace {

/// The blocks that hold anything, checked.
struct Terms {
  std::vector<Planes> planes;
  std::uint64_t ranks = 0;
};

Terms read_terms(std::span<const ConstBytes> blocks, std::size_t count) {
  Terms terms;
  terms.planes.reserve(blocks.size());
  for (const ConstBytes block : blocks) {
    const BlockHeader header = read_header(block);
    terms.ranks += header.number;
    require_block(header.form == BlockForm::kPlanes && terms.ranks <= kMaxSummedRanks &&
                  block.size() == two_bit_block_bytes(count, header.number));
    if (header.number == 0) continue;
    terms.planes.push_back(
        {block.data() + kBlockHeaderBytes, plane_count(header.number), plane_bytes(count)});
  }
  return terms;
}

class TwoBitEncoder final : public Encoder {
 public:
  TwoBitEncoder(const Gradient& gradient, float threshold)
      : gradient_(gradient), threshold_(threshold) {}

  std::size_t encode(std::size_t offset, std::size_t count, Bytes block) override {
    const std::size_t bytes = two_bit_block_bytes(count, 1);
    quantize_run(part_of(gradient_, offset, count), threshold_,
                 write_header(block, {BlockForm::kPlanes, 1}, bytes));
    return bytes;
  }

 private:
  Gradient gradient_;
  float threshold_;
};

class TwoBitCodec final : public Codec {
 public:
  explicit TwoBitCodec(float threshold) : threshold_(threshold) {}

  [[nodiscard]] std::unique_ptr<Encoder> start(const Gradient& gradient) const override {
    return std::make_unique<TwoBitEncoder>(gradient, threshold_);
  }

  [[nodiscard]] std::size_t max_block_bytes(std::size_t count, int ranks) const override {
    return two_bit_block_bytes(count, static_cast<std::uint64_t>(ranks));
  }

  [[nodiscard]] double typical_bits() const override { return 2; }

  [[nodiscard]] std::size_t encode_zeros(std::size_t /*count*/, Bytes block) const override {
    write_header(block, {BlockForm::kPlanes, 0}, kBlockHeaderBytes);
    return kBlockHeaderBytes;
  }

  [[nodiscard]] std::size_t merge(std::span<const ConstBytes> blocks, std::size_t count,
                                  Bytes merged, float* /*residual*/) const override {
    const Terms terms = read_terms(blocks, count);
    const std::size_t bytes = two_bit_block_bytes(count, terms.ranks);
    std::byte* const planes = write_header(merged, {BlockForm::kPlanes, terms.ranks}, bytes);
    if (terms.ranks > 0) {
      add_planes(terms.planes, 0, divide_up(count, kPlaneWordBits),
                 {planes, plane_count(terms.ranks), plane_bytes(count)});
    }
    return bytes;
  }

  /// The levels travel back as they are, and decode finishes them.
  [[nodiscard]] std::size_t conclude(std::span<const ConstBytes> blocks, std::size_t count,
                                     Finish /*finish*/, Bytes concluded,
                                     float* /*residual*/) const override {
    return merge(blocks, count, concluded, nullptr);
  }

  void decode(std::span<const ConstBytes> blocks, std::size_t count, Finish finish, DType dtype,
              std::byte* output) const override {
    const Terms terms = read_terms(blocks, count);
    if (terms.planes.empty()) {
      for (std::size_t i = 0; i < count; ++i) store_float(finished(0, finish), dtype, output, i);
      return;
    }
    if (terms.planes.size() == 1) {
      return dequantize_run(terms.planes[0], count, threshold_, {output, dtype, finish});
    }
    constexpr std::size_t kStrideBytes = plane_bytes(kTileElements);
    alignas(kCacheLineBytes) std::array<std::byte, kMaxPlanes * kStrideBytes> tile;
    const std::size_t planes = plane_count(terms.ranks);
    for (std::size_t first = 0; first < count; first += kTileElements) {
      const std::size_t length = std::min(kTileElements, count - first);
      add_planes(terms.planes, first / kPlaneWordBits, divide_up(length, kPlaneWordBits),
                 {tile.data(), planes, kStrideBytes});
      dequantize_run({tile.data(), planes, kStrideBytes}, length, threshold_,
                     {output + first * size_of(dtype), dtype, finish});
    }
  }

 private:
  float threshold_;
};

}  // namespace

std::unique_ptr<Codec> make_two_bit_codec(float threshold) {
  return std::make_unique<TwoBitCodec>(threshold);
}

}  // namespace gradwire

// The 2-bit codec. Blocks are added as bit planes, and only the final sum becomes floats.
#include <algorithm>
#include <vector>

#include "compression/cpu/codecs.hpp"
#include "compression/cpu/kernels.hpp"

namespace gradwire {
namespace {

/// Adds the levels of several blocks, one tile at a time.
class PlaneSum {
 public:
  static constexpr std::size_t kTileWords = 64;
  static constexpr std::size_t kElements = kTileWords * kPlaneWordBits;

  PlaneSum(std::span<const ConstBytes> blocks, std::size_t count) {
    terms_.reserve(blocks.size());
    for (const ConstBytes block : blocks) {
      const BlockHeader header = read_header(block);
      ranks_ += header.number;
      require_block(header.form == BlockForm::kPlanes && ranks_ <= kMaxSummedRanks &&
                    block.size() == two_bit_block_bytes(count, header.number));
      if (header.number == 0) continue;
      terms_.push_back(
          {block.data() + kBlockHeaderBytes, plane_count(header.number), plane_bytes(count)});
    }
  }

  [[nodiscard]] std::uint64_t ranks() const { return ranks_; }

  /// The sum of elements [first, first + count), valid until the next call. `first` is a multiple
  /// of kElements, and `count` is no more than that.
  Planes tile(std::size_t first, std::size_t count) {
    const std::size_t first_word = first / kPlaneWordBits;
    if (terms_.size() == 1) {
      return {terms_[0].data + first_word * sizeof(PlaneWord), terms_[0].count,
              terms_[0].stride_bytes};
    }
    const std::size_t words = divide_up(count, kPlaneWordBits);
    const std::size_t planes = plane_count(std::max<std::uint64_t>(ranks_, 1));
    for (std::size_t p = 0; p < planes; ++p) std::fill_n(sum_[p].begin(), words, 0);
    std::fill_n(not_finite_.begin(), words, 0);
    for (const Planes& term : terms_) add(term, first_word, words, planes);
    for (std::size_t p = 0; p + 1 < planes; ++p) {
      for (std::size_t w = 0; w < words; ++w) sum_[p][w] &= ~not_finite_[w];
    }
    for (std::size_t w = 0; w < words; ++w) sum_[planes - 1][w] |= not_finite_[w];
    return {reinterpret_cast<const std::byte*>(sum_.data()), planes, sizeof(Row)};
  }

 private:
  using Row = std::array<PlaneWord, kTileWords>;

  void add(const Planes term, std::size_t first_word, std::size_t words, std::size_t planes) {
    const std::size_t sign = term.count - 1;
    Row carry{};
    Row any_low_bit{};
    for (std::size_t p = 0; p < sign; ++p) {
      for (std::size_t w = 0; w < words; ++w) {
        const PlaneWord bits = term.word(p, first_word + w);
        any_low_bit[w] |= bits;
        add_plane(sum_[p][w], bits, carry[w]);
      }
    }
    // The sum is wider than the term, whose sign plane stands for all those above it.
    for (std::size_t p = sign; p < planes; ++p) {
      for (std::size_t w = 0; w < words; ++w) {
        add_plane(sum_[p][w], term.word(sign, first_word + w), carry[w]);
      }
    }
    for (std::size_t w = 0; w < words; ++w) {
      not_finite_[w] |= term.word(sign, first_word + w) & ~any_low_bit[w];
    }
  }

  std::vector<Planes> terms_;
  std::uint64_t ranks_ = 0;
  std::array<Row, plane_count(kMaxSummedRanks)> sum_;
  Row not_finite_;
};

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
                                  Bytes merged) const override {
    PlaneSum sum(blocks, count);
    const std::size_t bytes = two_bit_block_bytes(count, sum.ranks());
    std::byte* const planes = write_header(merged, {BlockForm::kPlanes, sum.ranks()}, bytes);
    for (std::size_t first = 0; first < count; first += PlaneSum::kElements) {
      const std::size_t length = std::min(PlaneSum::kElements, count - first);
      const Planes tile = sum.tile(first, length);
      for (std::size_t p = 0; p < plane_count(sum.ranks()); ++p) {
        std::memcpy(planes + p * plane_bytes(count) + plane_bytes(first),
                    tile.data + p * tile.stride_bytes, plane_bytes(length));
      }
    }
    return bytes;
  }

  /// The levels travel back as they are, and decode finishes them.
  [[nodiscard]] std::size_t conclude(std::span<const ConstBytes> blocks, std::size_t count,
                                     Finish /*finish*/, Bytes concluded) const override {
    return merge(blocks, count, concluded);
  }

  void decode(std::span<const ConstBytes> blocks, std::size_t count, Finish finish, DType dtype,
              std::byte* output) const override {
    PlaneSum sum(blocks, count);
    for (std::size_t first = 0; first < count; first += PlaneSum::kElements) {
      const std::size_t length = std::min(PlaneSum::kElements, count - first);
      dequantize_run(sum.tile(first, length), length, threshold_,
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

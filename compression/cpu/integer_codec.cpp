// The int8, int4 and int2 codecs. Blocks are added in float32, and their sum is rounded again, so
// it travels on as narrow as its terms came.
#include <algorithm>

#include "compression/cpu/codecs.hpp"
#include "compression/cpu/kernels.hpp"
#include "compression/format/integers.hpp"

namespace gradwire {
namespace {

class IntegerEncoder final : public Encoder {
 public:
  IntegerEncoder(const Gradient& gradient, unsigned bits) : gradient_(gradient), bits_(bits) {}

  std::size_t encode(std::size_t offset, std::size_t count, Bytes block) override {
    const IntegersLayout layout(count, bits_);
    std::byte* const levels = write_header(block, {BlockForm::kIntegers, bits_}, layout.bytes);
    round_to_integers(part_of(gradient_, offset, count), bits_, levels,
                      block.data() + layout.scales);
    return layout.bytes;
  }

 private:
  Gradient gradient_;
  unsigned bits_;
};

class IntegerCodec final : public Codec {
 public:
  explicit IntegerCodec(unsigned bits) : bits_(bits) {}

  [[nodiscard]] std::unique_ptr<Encoder> start(const Gradient& gradient) const override {
    return std::make_unique<IntegerEncoder>(gradient, bits_);
  }

  [[nodiscard]] std::size_t max_block_bytes(std::size_t count, int /*ranks*/) const override {
    return IntegersLayout(count, bits_).bytes;
  }

  [[nodiscard]] double typical_bits() const override { return bits_ + 16.0 / kScaleGroup; }

  [[nodiscard]] std::size_t encode_zeros(std::size_t count, Bytes block) const override {
    const std::size_t bytes = IntegersLayout(count, bits_).bytes;
    std::memset(write_header(block, {BlockForm::kIntegers, bits_}, bytes), 0,
                bytes - kBlockHeaderBytes);
    return bytes;
  }

  [[nodiscard]] std::size_t merge(std::span<const ConstBytes> blocks, std::size_t count,
                                  Bytes merged, float* residual) const override {
    if (blocks.size() > 1) return conclude(blocks, count, {}, merged, residual);
    const std::size_t bytes = checked_layout(blocks, count).bytes;
    require_block(bytes <= merged.size());
    std::ranges::copy(blocks[0], merged.begin());
    return bytes;
  }

  /// The sum travels back as it is, and decode finishes it.
  [[nodiscard]] std::size_t conclude(std::span<const ConstBytes> blocks, std::size_t count,
                                     Finish /*finish*/, Bytes concluded,
                                     float* residual) const override {
    const IntegersLayout layout = checked_layout(blocks, count);
    write_header(concluded, {BlockForm::kIntegers, bits_}, layout.bytes);
    for_each_tile(blocks, layout, count, [&](std::size_t first, Gradient sums) {
      Tile left{};
      sums.residual = Feedback::in_place(left.data());
      round_to_integers(sums, bits_, concluded.data() + levels_at(layout, first),
                        concluded.data() + scales_at(layout, first));
      if (residual == nullptr) return;
      auto* const kept = reinterpret_cast<std::byte*>(residual + first);
      const std::array terms{FloatArray{kept}, FloatArray{std::as_bytes(std::span(left)).data()}};
      sum_arrays(terms, sums.count, {kept});
    });
    return layout.bytes;
  }

  void decode(std::span<const ConstBytes> blocks, std::size_t count, Finish finish, DType dtype,
              std::byte* output) const override {
    const IntegersLayout layout = checked_layout(blocks, count);
    for_each_tile(blocks, layout, count, [&](std::size_t first, const Gradient& sums) {
      const FloatArray tile{sums.data};
      sum_arrays({&tile, 1}, sums.count, {output + first * size_of(dtype), dtype, finish});
    });
  }

 private:
  using Tile = std::array<float, kTileElements>;

  static std::size_t levels_at(const IntegersLayout& layout, std::size_t element) {
    return kBlockHeaderBytes + element / kScaleGroup * layout.group_bytes;
  }
  static std::size_t scales_at(const IntegersLayout& layout, std::size_t element) {
    return layout.scales + element / kScaleGroup * sizeof(std::uint16_t);
  }

  [[nodiscard]] IntegersLayout checked_layout(std::span<const ConstBytes> blocks,
                                              std::size_t count) const {
    const IntegersLayout layout(count, bits_);
    for (const ConstBytes block : blocks) {
      const BlockHeader header = read_header(block);
      require_block(header.form == BlockForm::kIntegers && header.number == bits_ &&
                    block.size() == layout.bytes);
    }
    return layout;
  }

  /// Calls visit(a tile's first element, its sums).
  template <class Visit>
  void for_each_tile(std::span<const ConstBytes> blocks, const IntegersLayout& layout,
                     std::size_t count, Visit visit) const {
    alignas(kCacheLineBytes) Tile sums;
    for (std::size_t first = 0; first < count; first += kTileElements) {
      const std::size_t length = std::min(kTileElements, count - first);
      std::fill_n(sums.data(), round_up(length, kScaleGroup), 0.0F);
      for (const ConstBytes block : blocks) {
        add_integers(block.data() + levels_at(layout, first),
                     block.data() + scales_at(layout, first), bits_, divide_up(length, kScaleGroup),
                     sums.data());
      }
      visit(first, Gradient{std::as_bytes(std::span(sums)).data(), DType::kFloat32, length});
    }
  }

  unsigned bits_;
};

}  // namespace

std::unique_ptr<Codec> make_integer_codec(unsigned bits) {
  return std::make_unique<IntegerCodec>(bits);
}

}  // namespace gradwire

// The threshold and top-k codecs. They differ in what they send, and share how it is added up.
#include <algorithm>

#include "compression/cpu/codecs.hpp"
#include "compression/cpu/sparse_block.hpp"
#include "compression/cpu/top_k.hpp"
#include "compression/format/sparse.hpp"

namespace gradwire {
namespace {

constexpr double kEntryBits = 48;
constexpr double kDenseBits = 32;

class ThresholdEncoder final : public Encoder {
 public:
  ThresholdEncoder(const Gradient& gradient, std::uint32_t least_magnitude)
      : gradient_(gradient), least_magnitude_(least_magnitude) {}

  std::size_t encode(std::size_t offset, std::size_t count, Bytes block) override {
    entries_.clear();
    for (std::size_t first = offset; first < offset + count; first += kTileElements) {
      const Gradient tile =
          part_of(gradient_, first, std::min(kTileElements, offset + count - first));
      mark_sent(gradient_, gather(tile, first, least_magnitude_, entries_));
    }
    return write_sparse_block(entries_, offset, count, block);
  }

 private:
  Gradient gradient_;
  std::uint32_t least_magnitude_;
  /// Only its capacity lasts from run to run.
  Entries entries_;
};

class TopKEncoder final : public Encoder {
 public:
  TopKEncoder(const Gradient& gradient, std::size_t k)
      : gradient_(gradient), entries_(select_top_k(gradient, k)) {}

  std::size_t encode(std::size_t offset, std::size_t count, Bytes block) override {
    const std::span<const Entry> run(first_from(offset), first_from(offset + count));
    mark_sent(gradient_, run);
    return write_sparse_block(run, offset, count, block);
  }

 private:
  [[nodiscard]] Entries::const_iterator first_from(std::size_t index) const {
    return std::ranges::partition_point(entries_,
                                        [&](const Entry entry) { return entry.index < index; });
  }

  Gradient gradient_;
  Entries entries_;
};

/// Calls `use(sum, first)` with the sum of `blocks` over each tile in turn.
template <class Use>
void sum_tiles(std::span<const ConstBytes> blocks, std::size_t count, const Use& use) {
  std::vector<SparseReader> readers;
  readers.reserve(blocks.size());
  for (const ConstBytes block : blocks) readers.emplace_back(block, count);

  alignas(kCacheLineBytes) std::array<float, kTileElements> storage;
  for (std::size_t first = 0; first < count; first += kTileElements) {
    const std::span<float> tile(storage.data(), std::min(kTileElements, count - first));
    std::ranges::fill(tile, 0.0F);
    for (SparseReader& reader : readers) reader.add_to(tile, first);
    use(Gradient{std::as_bytes(tile).data(), DType::kFloat32, tile.size()}, first);
  }
}

class SparseCodec : public Codec {
 public:
  [[nodiscard]] std::size_t max_block_bytes(std::size_t count, int /*ranks*/) const final {
    return float_block_bytes(count);
  }

  [[nodiscard]] std::size_t encode_zeros(std::size_t count, Bytes block) const final {
    return write_sparse_block({}, 0, count, block);
  }

  [[nodiscard]] std::size_t merge(std::span<const ConstBytes> blocks, std::size_t count,
                                  Bytes merged) const final {
    std::size_t bytes = 0;
    for (const ConstBytes block : blocks) bytes += block.size();
    Entries entries;
    entries.reserve(std::min(count, bytes / sizeof(float)));
    sum_tiles(blocks, count, [&](const Gradient& sum, std::size_t first) {
      gather(sum, first, kLeastNonzeroMagnitude, entries);
    });
    return write_sparse_block(entries, 0, count, merged);
  }

  /// The sums travel back as they are, and decode finishes them.
  [[nodiscard]] std::size_t conclude(std::span<const ConstBytes> blocks, std::size_t count,
                                     Finish /*finish*/, Bytes concluded) const final {
    return merge(blocks, count, concluded);
  }

  void decode(std::span<const ConstBytes> blocks, std::size_t count, Finish finish, DType dtype,
              std::byte* output) const final {
    sum_tiles(blocks, count, [&](const Gradient& sum, std::size_t first) {
      const FloatArray term{sum.data};
      sum_arrays({&term, 1}, sum.count, {output + first * size_of(dtype), dtype, finish});
    });
  }
};

class ThresholdCodec final : public SparseCodec {
 public:
  explicit ThresholdCodec(float threshold) : threshold_(threshold) {}

  [[nodiscard]] std::unique_ptr<Encoder> start(const Gradient& gradient) const override {
    return std::make_unique<ThresholdEncoder>(gradient, magnitude_bits(threshold_));
  }

  /// How much passes is up to the data. A guess on the high side keeps slices short on the wire.
  [[nodiscard]] double typical_bits() const override { return 0.05 * kEntryBits; }

 private:
  float threshold_;
};

class TopKCodec final : public SparseCodec {
 public:
  explicit TopKCodec(double ratio) : ratio_(ratio) {}

  [[nodiscard]] std::unique_ptr<Encoder> start(const Gradient& gradient) const override {
    const std::size_t k = top_k_count(ratio_, gradient.count);
    if (k >= gradient.count) {
      return std::make_unique<ThresholdEncoder>(gradient, kLeastNonzeroMagnitude);
    }
    return std::make_unique<TopKEncoder>(gradient, k);
  }

  [[nodiscard]] double typical_bits() const override {
    return std::min(ratio_ * kEntryBits, kDenseBits);
  }

 private:
  double ratio_;
};

}  // namespace

std::unique_ptr<Codec> make_threshold_codec(float threshold) {
  return std::make_unique<ThresholdCodec>(threshold);
}

std::unique_ptr<Codec> make_top_k_codec(double ratio) { return std::make_unique<TopKCodec>(ratio); }

}  // namespace gradwire

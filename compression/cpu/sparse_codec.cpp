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
    SparseWriter writer(block, count);
    writer.append_large(part_of(gradient_, offset, count), least_magnitude_);
    finish_picking(gradient_);
    return writer.finish();
  }

 private:
  Gradient gradient_;
  std::uint32_t least_magnitude_;
};

class TopKEncoder final : public Encoder {
 public:
  TopKEncoder(const Gradient& gradient, std::size_t k)
      : gradient_(gradient), entries_(select_top_k(gradient, k)) {}

  std::size_t encode(std::size_t offset, std::size_t count, Bytes block) override {
    auto next = std::ranges::partition_point(
        entries_, [&](const Entry entry) { return entry.index < offset; });
    SparseWriter writer(block, count);
    float* const residual = gradient_.residual.after;
    Picks picks;
    std::fill_n(picks.x.begin(), std::min(kTileElements, count), 0.0F);
    for (std::size_t first = offset; first < offset + count; first += kTileElements) {
      for (const std::uint16_t position : picks.picked()) picks.x[position] = 0;
      picks.elements = std::min(kTileElements, offset + count - first);
      picks.count = 0;
      for (; next != entries_.end() && next->index < first + picks.elements; ++next) {
        prefetch_residual_ahead(next);
        const Entry entry = *next;
        picks.positions[picks.count++] = static_cast<std::uint16_t>(entry.index - first);
        picks.x[entry.index - first] = entry.value;
        // The selection has left x there, or the old residual if x is not finite.
        if (residual != nullptr && is_finite(entry.value)) residual[entry.index] = 0;
      }
      writer.append(picks);
    }
    return writer.finish();
  }

 private:
  /// Entries lie too far apart for the processor to foresee, and each would wait for memory.
  void prefetch_residual_ahead(Entries::const_iterator entry) const {
    constexpr std::ptrdiff_t kAheadEntries = 24;
    if (gradient_.residual.after == nullptr || entries_.end() - entry <= kAheadEntries) return;
    __builtin_prefetch(gradient_.residual.after + entry[kAheadEntries].index);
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
    return SparseWriter(block, count).finish();
  }

  [[nodiscard]] std::size_t merge(std::span<const ConstBytes> blocks, std::size_t count,
                                  Bytes merged, float* /*residual*/) const final {
    SparseWriter writer(merged, count);
    sum_tiles(blocks, count, [&](const Gradient& sum, std::size_t /*first*/) {
      writer.append_large(sum, kLeastNonzeroMagnitude);
    });
    return writer.finish();
  }

  /// The sums travel back as they are, and decode finishes them.
  [[nodiscard]] std::size_t conclude(std::span<const ConstBytes> blocks, std::size_t count,
                                     Finish /*finish*/, Bytes concluded,
                                     float* /*residual*/) const final {
    return merge(blocks, count, concluded, nullptr);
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

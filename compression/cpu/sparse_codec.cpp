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

/// Takes what was picked from `tile`, and is now sent, out of the residual.
void mark_sent(const Gradient& tile, const Picks& picks) {
  if (tile.residual == nullptr) return;
  for (const std::uint16_t i : std::span(picks.positions).first(picks.count)) {
    keep_unsent(tile, i, picks.x[i], picks.x[i]);
  }
}

/// Writes the block of `run`, whose tiles `choose(tile, first, picks)` picks from.
template <class Choose>
std::size_t encode_tiles(const Gradient& run, Bytes block, const Choose& choose) {
  SparseWriter writer(block, run.count);
  Picks picks;
  for (std::size_t first = 0; first < run.count; first += kTileElements) {
    const Gradient tile = part_of(run, first, std::min(kTileElements, run.count - first));
    choose(tile, first, picks);
    mark_sent(tile, picks);
    writer.append(picks, first);
  }
  return writer.finish();
}

class ThresholdEncoder final : public Encoder {
 public:
  ThresholdEncoder(const Gradient& gradient, std::uint32_t least_magnitude)
      : gradient_(gradient), least_magnitude_(least_magnitude) {}

  std::size_t encode(std::size_t offset, std::size_t count, Bytes block) override {
    return encode_tiles(part_of(gradient_, offset, count), block,
                        [&](const Gradient& tile, std::size_t /*first*/, Picks& picks) {
                          pick(tile, least_magnitude_, picks);
                        });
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
    const auto take_entries = [&](const Gradient& tile, std::size_t first, Picks& picks) {
      picks.count = 0;
      for (; next != entries_.end() && next->index < offset + first + tile.count; ++next) {
        const std::size_t position = next->index - offset - first;
        picks.positions[picks.count++] = static_cast<std::uint16_t>(position);
        picks.x[position] = next->value;
      }
    };
    return encode_tiles(part_of(gradient_, offset, count), block, take_entries);
  }

 private:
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
                                  Bytes merged) const final {
    SparseWriter writer(merged, count);
    Picks picks;
    sum_tiles(blocks, count, [&](const Gradient& sum, std::size_t first) {
      pick(sum, kLeastNonzeroMagnitude, picks);
      writer.append(picks, first);
    });
    return writer.finish();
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

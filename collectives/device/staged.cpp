#include "collectives/device/staged.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "collectives/algorithms/allreduce.hpp"
#include "collectives/device/launcher.hpp"
#include "collectives/device/staged_blocks.hpp"
#include "compression/cpu/block_io.hpp"

namespace gradwire::gpu {
namespace {

/// The same regions in pinned memory.
std::vector<Region> mirror(DeviceSlice& device_slice, std::vector<Region> regions) {
  std::size_t bytes = 0;
  for (const Region& region : regions) bytes += round_up(region.bytes, kCacheLineBytes);
  std::byte* next = device_slice.scratch(Space::kPinned, bytes);
  for (Region& region : regions) {
    if (region.data != nullptr) region = {next, region.bytes, /*owned=*/true};
    next += round_up(region.bytes, kCacheLineBytes);
  }
  return regions;
}

void copy_regions(Context& context, Queue queue, const std::vector<Region>& from,
                  const std::vector<Region>& to) {
  // A copy engine leaves the cores to training, but takes a call for each region.
  constexpr std::size_t kEngineBytes = std::size_t{32} << 10;
  std::vector<Convert> small;
  for (std::size_t i = 0; i < from.size(); ++i) {
    if (from[i].data == nullptr) continue;
    if (from.size() == 1 || from[i].bytes >= kEngineBytes) {
      context.copy(queue, from[i].data, to[i].data, from[i].bytes);
    } else {
      small.push_back(copy_of(from[i].data, to[i].data, from[i].bytes));
    }
  }
  launch_all(context, queue, small);
}

/// Hands out the blocks that the GPU has made of one source.
class ArrivedBlocks final : public Encoder {
 public:
  void add(std::size_t offset, ConstBytes block) { blocks_[offset] = block; }

  std::size_t encode(std::size_t offset, std::size_t /*count*/, Bytes block) override {
    copy_bytes(blocks_.at(offset), block.data());
    return blocks_.at(offset).size();
  }

 private:
  std::map<std::size_t, ConstBytes> blocks_;
};

/// The host's codec, except that what it is asked to decode is kept for the GPU. So is a sum that
/// it rounds: the GPU rounds that once more, for the sake of its residual.
class UploadingCodec final : public Codec {
 public:
  struct Kept {
    std::vector<ConstBytes> blocks;
    std::size_t count;
    std::byte* output;
    float* residual;
  };

  UploadingCodec(const Codec& host, std::vector<Kept>& kept) : host_(host), kept_(kept) {}

  [[nodiscard]] std::unique_ptr<Encoder> start(const Gradient& gradient) const override {
    return host_.start(gradient);
  }
  [[nodiscard]] std::size_t max_block_bytes(std::size_t count, int ranks) const override {
    return host_.max_block_bytes(count, ranks);
  }
  [[nodiscard]] double typical_bits() const override { return host_.typical_bits(); }
  [[nodiscard]] std::size_t encode_zeros(std::size_t count, Bytes block) const override {
    return host_.encode_zeros(count, block);
  }
  [[nodiscard]] std::size_t merge(std::span<const ConstBytes> blocks, std::size_t count,
                                  Bytes merged, float* residual) const override {
    if (residual != nullptr && blocks.size() > 1) keep(blocks, count, nullptr, residual);
    return host_.merge(blocks, count, merged, nullptr);
  }
  [[nodiscard]] std::size_t conclude(std::span<const ConstBytes> blocks, std::size_t count,
                                     Finish finish, Bytes concluded,
                                     float* residual) const override {
    if (residual != nullptr) keep(blocks, count, nullptr, residual);
    return host_.conclude(blocks, count, finish, concluded, nullptr);
  }
  void decode(std::span<const ConstBytes> blocks, std::size_t count, Finish /*finish*/,
              DType /*dtype*/, std::byte* output) const override {
    keep(blocks, count, output, nullptr);
  }

 private:
  void keep(std::span<const ConstBytes> blocks, std::size_t count, std::byte* output,
            float* residual) const {
    for (const ConstBytes block : blocks) {
      require_block(block_bytes(read_header(block), count) == block.size());
    }
    kept_.push_back({{blocks.begin(), blocks.end()}, count, output, residual});
  }

  const Codec& host_;
  std::vector<Kept>& kept_;
};

void decode_on_device(DeviceSlice& device_slice, const CodedSlice& slice,
                      std::span<const UploadingCodec::Kept> kept) {
  std::vector<Summing> sums;
  std::size_t bytes = 0;
  for (const auto& [blocks, count, output, residual] : kept) {
    const std::size_t frame = frame_bytes(std::ranges::max(blocks, {}, &ConstBytes::size).size());
    sums.push_back({nullptr, frame, frame, blocks.size(), count, output, nullptr, residual});
    bytes += frame * blocks.size();
  }
  // A power of two, because the lengths of sparse blocks change from step to step.
  std::byte* const pinned = device_slice.scratch(Space::kPinned, std::bit_ceil(bytes));
  std::byte* const on_device = device_slice.scratch(Space::kDevice, std::bit_ceil(bytes));
  std::size_t offset = 0;
  for (std::size_t i = 0; i < sums.size(); ++i) {
    sums[i].first_frame = on_device + offset;
    for (const ConstBytes block : kept[i].blocks) {
      copy_bytes(block, pinned + offset + kFrameLeadBytes);
      offset += sums[i].frame_bytes;
    }
  }
  device_slice.context().copy(Queue::kOut, pinned, on_device, bytes);
  Coder& coder = device_slice.make_coder(slice.compression);
  // One at a time, since a host's sum and the whole one add to the same residual.
  for (Summing sum : sums) {
    if (sum.residual == nullptr) continue;
    sum.to = device_slice.scratch(Space::kDevice, sum.frame_bytes);
    coder.conclude(Queue::kOut, {&sum, 1}, {});
  }
  std::erase_if(sums, [](const Summing& sum) { return sum.residual != nullptr; });
  coder.decode(Queue::kOut, sums, slice.reduction.finish, slice.reduction.dtype);
}

}  // namespace

Task run_staged(DeviceSlice& device_slice, Collective collective) {
  const bool is_broadcast = collective.kind == Collective::kBroadcast;
  const bool is_root = device_slice.exchange().fabric().placement.rank() == collective.root;
  Collective pinned = collective;
  pinned.inputs = mirror(device_slice, collective.inputs);
  pinned.outputs = is_broadcast || collective.kind == Collective::kAllreduce
                       ? pinned.inputs
                       : mirror(device_slice, collective.outputs);
  if (!is_broadcast || is_root) {
    copy_regions(device_slice.context(), Queue::kIn, collective.inputs, pinned.inputs);
  }
  co_await device_slice.catch_up(Queue::kIn);
  Task on_host = run_on_host(device_slice.exchange(), pinned);
  co_await on_host;
  copy_regions(device_slice.context(), Queue::kOut, pinned.outputs, collective.outputs);
}

Task run_staged(DeviceSlice& device_slice, CodedSlice slice) {
  std::deque<ArrivedBlocks> encoders(slice.runs.size());
  std::vector<Encoding> encodings;
  std::vector<std::size_t> origins;
  for (std::size_t i = 0; i < slice.runs.size(); ++i) {
    if (slice.sources[i]->gradient.data == nullptr || slice.runs[i].range.count == 0) continue;
    slice.runs[i].encoder = &encoders[i];
    encodings.push_back({slice.sources[i], slice.runs[i].range});
    origins.push_back(i);
  }
  StagedBlocks blocks(device_slice.context(), slice.compression, std::move(encodings));
  co_await device_slice.exchange().until([&] { return blocks.advance(); });
  for (std::size_t i = 0; i < origins.size(); ++i) {
    encoders[origins[i]].add(blocks.runs()[i].range.offset, blocks.block(i));
  }

  std::vector<UploadingCodec::Kept> kept;
  const UploadingCodec codec(*slice.reduction.codec, kept);
  CodedReduction reduction = slice.reduction;
  reduction.codec = &codec;
  Task on_host =
      allreduce_coded(device_slice.exchange(), reduction, slice.runs, slice.typical_bytes);
  co_await on_host;
  decode_on_device(device_slice, slice, kept);
}

}  // namespace gradwire::gpu

#include "collectives/device/staged_blocks.hpp"

#include <utility>

#include "collectives/device/launcher.hpp"

namespace gradwire::gpu {

StagedBlocks::StagedBlocks(Context& context, const Compression& compression,
                           std::vector<Encoding> runs)
    : context_(context), compression_(compression), runs_(std::move(runs)) {}

bool StagedBlocks::advance() {
  if (wave_) {
    if (!context_.has_happened(wave_->arrived)) return false;
    collect(*wave_);
    wave_.reset();
  }
  if (blocks_.size() == runs_.size()) return true;
  launch_wave();
  return false;
}

void StagedBlocks::launch_wave() {
  constexpr std::size_t kWaveElements = std::size_t{4} << 20;
  Wave& wave = wave_.emplace(Wave{.coder = Coder(context_, compression_), .end = blocks_.size()});
  std::size_t bytes = 0;
  for (std::size_t elements = 0; wave.end < runs_.size() && elements < kWaveElements; ++wave.end) {
    elements += runs_[wave.end].range.count;
    bytes += wave.coder.frame_bytes_for(runs_[wave.end].range.count);
  }
  wave.on_device = context_.take(Space::kDevice, bytes);
  wave.pinned = context_.take(Space::kPinned, bytes);

  const auto runs = std::span(runs_).subspan(blocks_.size(), wave.end - blocks_.size());
  std::vector<CopyBlock> copies;
  std::size_t offset = 0;
  for (Encoding& run : runs) {
    const std::size_t frame = wave.coder.frame_bytes_for(run.range.count);
    run.frame = wave.on_device.get() + offset;
    copies.push_back({run.frame + kFrameLeadBytes, wave.pinned.get() + offset + kFrameLeadBytes,
                      run.range.count, frame - kFrameLeadBytes});
    offset += frame;
  }
  wave.coder.encode(Queue::kIn, runs);
  if (wave.coder.has_fixed_lengths()) {
    context_.copy(Queue::kIn, wave.on_device.get(), wave.pinned.get(), bytes);
  } else {
    launch_all(context_, Queue::kIn, copies);
  }
  wave.arrived = context_.mark(Queue::kIn);
}

void StagedBlocks::collect(const Wave& wave) {
  while (blocks_.size() < wave.end) {
    const Encoding& run = runs_[blocks_.size()];
    const std::byte* const block =
        wave.pinned.get() + (run.frame - wave.on_device.get()) + kFrameLeadBytes;
    blocks_.emplace_back(block, block + block_bytes(header_of(block), run.range.count));
  }
}

}  // namespace gradwire::gpu

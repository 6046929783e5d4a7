// Encodes runs on the GPU, and brings their blocks, and nothing else, to the host.
#pragma once

#include <optional>
#include <vector>

#include "collectives/device/coder.hpp"

namespace gradwire::gpu {

class StagedBlocks {
 public:
  /// The runs need no frames. Their sources outlive this.
  StagedBlocks(Context& context, const Compression& compression, std::vector<Encoding> runs);

  /// Moves on without blocking, and returns whether every block has arrived.
  bool advance();
  [[nodiscard]] const std::vector<Encoding>& runs() const { return runs_; }
  [[nodiscard]] ConstBytes block(std::size_t run) const { return blocks_[run]; }

 private:
  /// The runs that are on the device at once. A block needs room for the dense worst case.
  struct Wave {
    Coder coder;
    Buffer on_device{};
    Buffer pinned{};
    std::size_t end = 0;
    Event arrived{};
  };

  void launch_wave();
  void collect(const Wave& wave);

  Context& context_;
  Compression compression_;
  std::vector<Encoding> runs_;
  std::vector<std::vector<std::byte>> blocks_;
  std::optional<Wave> wave_;
};

}  // namespace gradwire::gpu

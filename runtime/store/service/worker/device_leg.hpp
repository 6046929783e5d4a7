// The part of an access that lies between a GPU and the host, where the shards are. A gradient is
// compressed before it comes down; a result goes up before its operation ends.
#pragma once

#include <memory>
#include <optional>

#include "collectives/device/port.hpp"
#include "collectives/device/staged_blocks.hpp"

namespace gradwire::store {

struct Transfer;

/// Gives `transfer` a leg if its input or its result is on a GPU. Call it on the submitting thread.
/// A result that the caller gave no place goes where `like` is, unless that is null.
void add_device_leg(Transfer& transfer, gpu::Port& port, const TensorView* like);

/// A copy on the host of a caller's tensor, for which it waits; or the tensor itself.
TensorView fetch(const TensorView& tensor, gpu::Port& port);
/// A copy of a dense host tensor where `like` is; or the tensor itself.
TensorView place_like(const TensorView& tensor, const TensorView& like, gpu::Port& port);

/// No method blocks. The first two move on, and return whether they have ended.
class DeviceLeg {
 public:
  DeviceLeg(const gpu::Port& port, const Transfer& transfer);

  /// Leaves the transfer's input on the host, or else its fragments' blocks here.
  bool bring_down(Transfer& transfer, std::optional<TensorView>& residual);
  bool carry_up(const Transfer& transfer);

  /// If the GPU has encoded the fragment.
  [[nodiscard]] std::optional<ConstBytes> block(std::size_t first_element) const;

 private:
  void start_down(Transfer& transfer, std::optional<TensorView>& residual);

  const gpu::Port& port_;
  std::shared_ptr<gpu::Context> context_;
  gpu::Readiness readiness_;
  bool going_down_ = false;
  /// What the queued work reads and writes.
  std::vector<TensorView> held_;
  gpu::Source source_;
  std::optional<gpu::StagedBlocks> blocks_;
  gpu::Event down_;
  gpu::Event up_;
};

}  // namespace gradwire::store

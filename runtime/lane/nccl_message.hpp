// A send or a receive between two GPUs, on their group's communicator. It takes its place in the
// one order of NCCL calls like a slice of a group of two, but only once both tensors are ready: a
// place that waited for a stream would hold up the slices that the stream may be waiting for. An
// end whose caller waits for the queueing counts as ready: all that its stream waits for is queued.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "collectives/device/link.hpp"

namespace gradwire {

class NcclMessage {
 public:
  /// Says to the other end that this one is ready, with no stamp, and later which it proposes.
  using Tell = std::function<void(std::optional<std::uint64_t> stamp)>;

  /// `pair` is the same at both ends, and belongs to no other message.
  NcclMessage(gpu::Link& link, gpu::Sequencer::Group pair, Tell tell)
      : link_(link), context_(link.context()), pair_(pair), tell_(std::move(tell)) {}

  void on_word(std::optional<std::uint64_t> stamp);
  /// Moves on, and returns the event that ends it once all is queued. It throws NCCL's errors.
  gpu::Event queue(const TensorView& tensor, gpu::Readiness& readiness, bool is_hurried, bool sends,
                   int peer);

 private:
  bool has_turn(gpu::Readiness& readiness, bool is_hurried);

  gpu::Link& link_;
  std::shared_ptr<gpu::Context> context_;
  gpu::Sequencer::Group pair_;
  Tell tell_;
  bool is_ready_ = false;
  bool peer_is_ready_ = false;
  std::optional<std::uint64_t> peers_stamp_;
  gpu::Sequencer::Ticket* ticket_ = nullptr;
  /// What NCCL reads or writes: the tensor, or a dense copy. Set when the call is issued.
  std::optional<TensorView> dense_;
};

}  // namespace gradwire

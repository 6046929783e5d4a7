#include "runtime/lane/nccl_message.hpp"

#include <algorithm>

namespace gradwire {

using gpu::Queue;

void NcclMessage::on_word(std::optional<std::uint64_t> stamp) {
  peer_is_ready_ = true;
  peers_stamp_ = stamp;
}

bool NcclMessage::has_turn(gpu::Readiness& readiness, bool is_hurried) {
  gpu::Sequencer& sequencer = context_->sequencer();
  if (!is_ready_) {
    if (!is_hurried && !readiness.has_come()) return false;
    is_ready_ = true;
    if (!peer_is_ready_) tell_(std::nullopt);
  }
  if (!peer_is_ready_) return false;
  if (ticket_ == nullptr) {
    ticket_ = &sequencer.propose(pair_);
    tell_(ticket_->stamp);
  }
  if (peers_stamp_ && !ticket_->settled) {
    sequencer.settle(*ticket_, std::max(ticket_->stamp, *peers_stamp_));
  }
  return sequencer.has_turn(*ticket_);
}

gpu::Event NcclMessage::queue(const TensorView& tensor, gpu::Readiness& readiness, bool is_hurried,
                              bool sends, int peer) {
  const bool has_strides = !tensor.is_contiguous();
  if (!dense_) {
    if (!has_turn(readiness, is_hurried)) return nullptr;
    readiness.hold_up(Queue::kWire);
    dense_ = has_strides
                 ? context_->allocate(tensor.dtype, tensor.shape, context_->stream(Queue::kWire))
                 : tensor;
    if (has_strides && sends) context_->copy(Queue::kWire, tensor, *dense_);
    auto* const data = static_cast<std::byte*>(dense_->data);
    const gpu::NcclCall call{.kind = sends ? gpu::NcclCall::kSend : gpu::NcclCall::kReceive,
                             .from = sends ? data : nullptr,
                             .to = sends ? nullptr : data,
                             .count = tensor.bytes(),
                             .peer = peer};
    link_.communicator().issue({&call, 1});
  }
  if (!link_.communicator().ready()) return nullptr;
  if (has_strides && !sends) context_->copy(Queue::kWire, *dense_, tensor);
  context_->sequencer().end_turn(*ticket_);
  return context_->mark(Queue::kWire);
}

}  // namespace gradwire

#include "collectives/exchange.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace gradwire {
namespace {

void note_link_message(Traffic& traffic, std::size_t bytes) {
  traffic.largest_link_message_bytes = std::max(traffic.largest_link_message_bytes, bytes);
}

}  // namespace

void copy_bytes(ConstBytes from, std::byte* to) {
  if (!from.empty() && from.data() != to) std::memmove(to, from.data(), from.size());
}

Exchange::~Exchange() {
  for (BufferPool::Buffer& buffer : buffers_) fabric_.pool.give_back(std::move(buffer));
}

void Exchange::start(Task task) {
  task_ = std::move(task);
  resume(task_.handle());
}

bool Exchange::advance() {
  if (done() || !holds_(condition_)) return false;
  resume(waiter_);
  return true;
}

void Exchange::resume(std::coroutine_handle<> coroutine) {
  coroutine.resume();
  if (!done()) return;
  task_.await_resume();
  for (const Staged& staged : staged_) copy_bytes(staged.from, staged.to.data());
  for (const Receipt& receipt : receipts_) {
    if (!receipt.over_link) continue;
    traffic_.link_received_bytes += receipt.incoming.length;
    note_link_message(traffic_, receipt.incoming.length);
  }
}

Bytes Exchange::scratch(std::size_t bytes) {
  return {buffers_.emplace_back(fabric_.pool.take(bytes)).memory.get(), bytes};
}

ConstBytes Exchange::sendable(ConstBytes bytes, bool owned) {
  if (owned) return bytes;
  const Bytes copy = scratch(bytes.size());
  copy_bytes(bytes, copy.data());
  return copy;
}

Bytes Exchange::receivable(Bytes bytes, bool owned) {
  if (owned) return bytes;
  const Bytes room = scratch(bytes.size());
  staged_.push_back({room, bytes});
  return room;
}

int Exchange::tag(Phase phase) const {
  return fabric_.first_tag + static_cast<int>(position_ % fabric_.max_slices) * kTagsPerSlice +
         static_cast<int>(phase);
}

void Exchange::send(int peer, Phase phase, ConstBytes bytes) {
  traffic_.sent_bytes += bytes.size();
  if (!fabric_.placement.is_neighbour(peer)) {
    traffic_.link_sent_bytes += bytes.size();
    note_link_message(traffic_, bytes.size());
  }
  fabric_.transport.send(fabric_.job_ranks[static_cast<std::size_t>(peer)], tag(phase), bytes,
                         pending_);
}

const Incoming& Exchange::receive(int peer, Phase phase, Bytes room) {
  Incoming& incoming =
      receipts_.emplace_front(Receipt{{room}, !fabric_.placement.is_neighbour(peer)}).incoming;
  fabric_.transport.receive(fabric_.job_ranks[static_cast<std::size_t>(peer)], tag(phase), room,
                            incoming.length, pending_);
  return incoming;
}

void Exchange::start_library_allreduce(Bytes values, DType dtype, ReduceOp op) {
  // The library does not say what it sends, so count the least that any allreduce must.
  const auto ranks = static_cast<std::size_t>(fabric_.placement.size());
  const auto hosts = static_cast<std::size_t>(fabric_.placement.hosts());
  traffic_.sent_bytes += 2 * values.size() * (ranks - 1) / ranks;
  traffic_.link_sent_bytes += 2 * values.size() * (hosts - 1) / ranks;
  fabric_.transport.allreduce(values, dtype, op, pending_);
}

void Exchange::wake_neighbours() const {
  for (const int peer : fabric_.placement.neighbours()) {
    if (peer == fabric_.placement.rank()) continue;
    fabric_.transport.wake(fabric_.job_ranks[static_cast<std::size_t>(peer)]);
  }
}

}  // namespace gradwire

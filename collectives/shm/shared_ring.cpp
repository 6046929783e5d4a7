#include "collectives/shm/shared_ring.hpp"

#include <algorithm>
#include <utility>

namespace gradwire {

std::size_t SharedRing::mapping_bytes(int ranks, std::size_t ring_bytes) {
  return static_cast<std::size_t>(ranks) * (sizeof(Flags) + ring_bytes);
}

SharedRing::SharedRing(std::shared_ptr<void> mapping, int ranks, int index, std::size_t ring_bytes)
    : mapping_(std::move(mapping)), ranks_(ranks), index_(index), ring_bytes_(ring_bytes) {}

SharedRing::Flags& SharedRing::flags(int index) const {
  return static_cast<Flags*>(mapping_.get())[index];
}

std::byte* SharedRing::area(int index, const Lease& lease) const {
  return static_cast<std::byte*>(mapping_.get()) + mapping_bytes(ranks_, 0) +
         static_cast<std::size_t>(index) * ring_bytes_ + lease.begin % ring_bytes_;
}

SharedRing::Lease SharedRing::lease(std::size_t bytes, std::size_t stages) {
  bytes = round_up(bytes, kCacheLineBytes);
  if (cursor_ % ring_bytes_ + bytes > ring_bytes_) cursor_ = round_up(cursor_, ring_bytes_);
  const Lease next{leases_++, stages_, cursor_, cursor_ + bytes};
  stages_ += stages;
  cursor_ = next.end;
  open_.push_back({next});
  return next;
}

bool SharedRing::is_free(const Lease& lease) {
  if (lease.end <= released_by_all_ + ring_bytes_) return true;
  released_by_all_ = UINT64_MAX;
  for (int index = 0; index < ranks_; ++index) {
    released_by_all_ = std::min(released_by_all_,
                                flags(index).released_until.value.load(std::memory_order_acquire));
  }
  return lease.end <= released_by_all_ + ring_bytes_;
}

void SharedRing::publish(const Lease& lease, std::size_t stage) {
  flags(index_).stages[lease.number % kMaxLeases].value.store(lease.stages_before + stage,
                                                              std::memory_order_release);
}

bool SharedRing::all_reached(const Lease& lease, std::size_t stage) const {
  for (int index = 0; index < ranks_; ++index) {
    const Counter& flag = flags(index).stages[lease.number % kMaxLeases];
    if (flag.value.load(std::memory_order_acquire) < lease.stages_before + stage) return false;
  }
  return true;
}

void SharedRing::release(const Lease& lease) {
  open_[lease.number - open_.front().lease.number].released = true;
  while (!open_.empty() && open_.front().released) {
    flags(index_).released_until.value.store(open_.front().lease.end, std::memory_order_release);
    open_.pop_front();
  }
}

}  // namespace gradwire

#include "scheduler/slice_queue.hpp"

#include <algorithm>

#include "common/memory.hpp"

namespace gradwire {
namespace {

// Cutting at multiples of this keeps SIMD loops and packed bits whole.
constexpr std::uint64_t kAlignmentUnits = 64;
// Fusion looks past this many operations that do not fit, so mixed types still fuse and a pop stays
// O(1).
constexpr int kFusionLookahead = 8;

std::uint64_t units_within(const QueuedOperation& operation, std::size_t bytes) {
  const std::uint64_t units =
      std::min<std::uint64_t>(bytes * 8 / operation.unit_bits, operation.max_units);
  return units < kAlignmentUnits ? std::max<std::uint64_t>(units, 1)
                                 : units / kAlignmentUnits * kAlignmentUnits;
}

}  // namespace

SliceQueue::Place SliceQueue::place_of(const QueuedOperation& operation, Arrival arrival) const {
  return {policy_ == Policy::kFifo ? 0 : -std::int64_t{operation.priority}, arrival};
}

void SliceQueue::push(const QueuedOperation& operation) {
  entries_.emplace_hint(entries_.end(), arrivals_, Entry{operation});
  order_.insert(place_of(operation, arrivals_++));
}

SliceQueue::Arrival SliceQueue::next_arrival() const {
  return slices_since_oldest_ + 1 >= kOldestEvery ? entries_.begin()->first
                                                  : order_.begin()->second;
}

std::size_t SliceQueue::next_bytes(SliceLimits limits) const {
  const Entry& entry = entries_.at(next_arrival());
  limits = entry.operation.limits.value_or(limits);
  const std::uint64_t units =
      std::min(entry.left(), units_within(entry.operation, limits.slice_bytes));
  return divide_up(units * entry.operation.unit_bits, 8);
}

Slice SliceQueue::pop(SliceLimits limits) {
  const Arrival arrival = next_arrival();
  slices_since_oldest_ = arrival == entries_.begin()->first ? 0 : slices_since_oldest_ + 1;
  const Entry entry = entries_.at(arrival);
  limits = entry.operation.limits.value_or(limits);
  const std::uint64_t units =
      std::min(entry.left(), units_within(entry.operation, limits.slice_bytes));

  Slice slice;
  take(arrival, units, slice);
  const std::uint64_t fused_units = units_within(entry.operation, limits.fusion_bytes);
  // The tail of a large operation travels alone, straight from its tensor.
  if (units == entry.operation.units && units < fused_units && limits.fusion_bytes > 0 &&
      entry.operation.fusion_key != FusionKey{}) {
    fuse(entry.operation.fusion_key, fused_units - units, slice);
  }
  return slice;
}

void SliceQueue::fuse(const FusionKey& key, std::uint64_t room_units, Slice& slice) {
  int skipped = 0;
  for (auto next = order_.begin(); next != order_.end() && skipped < kFusionLookahead;) {
    const Arrival arrival = (next++)->second;
    const Entry& entry = entries_.at(arrival);
    if (entry.operation.fusion_key == key && entry.left() <= room_units) {
      room_units -= entry.left();
      take(arrival, entry.left(), slice);
    } else {
      ++skipped;
    }
  }
}

void SliceQueue::take(Arrival arrival, std::uint64_t units, Slice& slice) {
  const auto found = entries_.find(arrival);
  Entry& entry = found->second;
  slice.segments.push_back({entry.operation.id, entry.sent_units, units});
  slice.bytes += divide_up(units * entry.operation.unit_bits, 8);
  entry.sent_units += units;
  if (entry.left() == 0) {
    order_.erase(place_of(entry.operation, arrival));
    entries_.erase(found);
  }
}

}  // namespace gradwire

#include "scheduler/slice_queue.hpp"

#include <algorithm>

#include "common/memory.hpp"

namespace gradwire {
namespace {

// Cutting at multiples of this keeps SIMD loops and packed bits whole.
constexpr std::uint64_t kAlignmentUnits = 64;
// Fusion looks past this many jobs that do not fit, so mixed types still fuse and a pop stays O(1).
constexpr int kFusionLookahead = 8;

std::uint64_t units_within(const Job& job, std::size_t bytes) {
  const std::uint64_t units = std::min<std::uint64_t>(bytes * 8 / job.unit_bits, job.max_units);
  return units < kAlignmentUnits ? std::max<std::uint64_t>(units, 1)
                                 : units / kAlignmentUnits * kAlignmentUnits;
}

}  // namespace

SliceQueue::Place SliceQueue::place_of(const Job& job, Arrival arrival) const {
  return {policy_ == Policy::kFifo ? 0 : -std::int64_t{job.priority}, arrival};
}

void SliceQueue::push(const Job& job) {
  entries_.emplace_hint(entries_.end(), arrivals_, Entry{job});
  order_.insert(place_of(job, arrivals_++));
}

SliceQueue::Arrival SliceQueue::next_arrival() const {
  return slices_since_oldest_ + 1 >= kOldestEvery ? entries_.begin()->first
                                                  : order_.begin()->second;
}

std::size_t SliceQueue::next_bytes(SliceLimits limits) const {
  const Entry& entry = entries_.at(next_arrival());
  limits = entry.job.limits.value_or(limits);
  const std::uint64_t units = std::min(entry.left(), units_within(entry.job, limits.slice_bytes));
  return divide_up(units * entry.job.unit_bits, 8);
}

Slice SliceQueue::pop(SliceLimits limits) {
  const Arrival arrival = next_arrival();
  slices_since_oldest_ = arrival == entries_.begin()->first ? 0 : slices_since_oldest_ + 1;
  const Entry entry = entries_.at(arrival);
  limits = entry.job.limits.value_or(limits);
  const std::uint64_t units = std::min(entry.left(), units_within(entry.job, limits.slice_bytes));

  Slice slice;
  take(arrival, units, slice);
  const std::uint64_t fused_units = units_within(entry.job, limits.fusion_bytes);
  // The tail of a large job travels alone, straight from its tensor.
  if (units == entry.job.units && units < fused_units && limits.fusion_bytes > 0 &&
      entry.job.fusion_key != FusionKey{}) {
    fuse(entry.job.fusion_key, fused_units - units, slice);
  }
  return slice;
}

void SliceQueue::fuse(const FusionKey& key, std::uint64_t room_units, Slice& slice) {
  int skipped = 0;
  for (auto next = order_.begin(); next != order_.end() && skipped < kFusionLookahead;) {
    const Arrival arrival = (next++)->second;
    const Entry& entry = entries_.at(arrival);
    if (entry.job.fusion_key == key && entry.left() <= room_units) {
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
  slice.pieces.push_back({entry.job.id, entry.sent_units, units});
  slice.bytes += divide_up(units * entry.job.unit_bits, 8);
  entry.sent_units += units;
  if (entry.left() == 0) {
    order_.erase(place_of(entry.job, arrival));
    entries_.erase(found);
  }
}

}  // namespace gradwire

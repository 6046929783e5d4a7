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
  if (operation.grain > 0)
    return std::max<std::uint64_t>(units / operation.grain, 1) * operation.grain;
  return units < kAlignmentUnits ? std::max<std::uint64_t>(units, 1)
                                 : units / kAlignmentUnits * kAlignmentUnits;
}

}  // namespace

SliceQueue::Place SliceQueue::place_of(const QueuedOperation& operation, Arrival arrival) const {
  return {policy_ == Policy::kFifo ? 0 : -std::int64_t{operation.priority}, arrival};
}

SliceQueue::Place SliceQueue::place_in_stage(const QueuedOperation& operation,
                                             Arrival arrival) const {
  return operation.stage == Stage::kSums ? Place{0, arrival} : place_of(operation, arrival);
}

void SliceQueue::push(const QueuedOperation& operation) {
  if (operation.stage != Stage::kNone)
    stages_[operation.stage].insert(place_in_stage(operation, arrivals_));
  entries_.emplace_hint(entries_.end(), arrivals_, Entry{operation});
  order_.insert(place_of(operation, arrivals_++));
}

SliceQueue::Arrival SliceQueue::next_turn() const {
  return slices_since_oldest_ + 1 >= kOldestEvery ? entries_.begin()->first
                                                  : order_.begin()->second;
}

SliceQueue::Arrival SliceQueue::served_for(Arrival turn) const {
  if (stages_.empty()) return turn;
  const Stage stage = entries_.at(turn).operation.stage;
  const auto& [earliest, waiting] = *stages_.begin();
  const bool yields = stage == Stage::kSums || (stage != Stage::kNone && stage > earliest);
  return yields ? waiting.begin()->second : turn;
}

std::size_t SliceQueue::next_bytes(SliceLimits limits) const {
  const Entry& entry = entries_.at(served_for(next_turn()));
  limits = entry.operation.limits.value_or(limits);
  const std::uint64_t units =
      std::min(entry.left(), units_within(entry.operation, limits.slice_bytes));
  return divide_up(units * entry.operation.unit_bits, 8);
}

Slice SliceQueue::pop(SliceLimits limits) {
  const Arrival turn = next_turn();
  const Arrival arrival = served_for(turn);
  slices_since_oldest_ = turn == entries_.begin()->first ? 0 : slices_since_oldest_ + 1;
  const Entry entry = entries_.at(arrival);
  limits = entry.operation.limits.value_or(limits);
  const std::uint64_t units =
      std::min(entry.left(), units_within(entry.operation, limits.slice_bytes));

  Slice slice{.segments = {}, .stage = entry.operation.stage};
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
  if (slice.stage != Stage::kNone && !stages_.contains(slice.stage)) return;
  const std::set<Place>& order = slice.stage == Stage::kNone ? order_ : stages_.at(slice.stage);
  // Taking the last of a stage destroys `order`, so its end is looked for beforehand.
  auto next = order.begin();
  for (bool more = !order.empty(); more && skipped < kFusionLookahead;) {
    const Arrival arrival = (next++)->second;
    more = next != order.end();
    const Entry& entry = entries_.at(arrival);
    if (entry.operation.fusion_key == key && entry.operation.stage == slice.stage &&
        entry.left() <= room_units) {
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
  if (entry.left() > 0) return;
  order_.erase(place_of(entry.operation, arrival));
  if (const auto stage = stages_.find(entry.operation.stage); stage != stages_.end()) {
    stage->second.erase(place_in_stage(entry.operation, arrival));
    if (stage->second.empty()) stages_.erase(stage);
  }
  entries_.erase(found);
}

}  // namespace gradwire

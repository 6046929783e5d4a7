// Cuts operations into slices, fuses small ones, and hands the slices out by priority. The same
// calls always give the same slices, which is how ranks agree on an order without discussing it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

namespace gradwire {

using OperationId = std::uint64_t;

/// Operations may share a slice if their keys are equal and not all zero.
using FusionKey = std::array<std::uint64_t, 4>;

struct SliceLimits {
  std::size_t slice_bytes = 0;
  std::size_t fusion_bytes = 0;
};

/// The steps towards a norm. None gets a slice while one of an earlier step has any left: it lends
/// that one its turn. So results use the link only when no sum wants it.
enum class Stage : std::uint8_t {
  kSums,     // these go in the order pushed, since the norm needs them all
  kNorm,     // the exchange of their squares
  kResults,  // the way back, where it is apart from the sums
  kNone,
};

/// A run of units, usually a tensor's elements, to be sent.
struct QueuedOperation {
  OperationId id = 0;
  int priority = 0;
  /// An operation of no units still gets one, empty, segment.
  std::uint64_t units = 0;
  /// What a unit costs to send. Bits, because a compressed element takes less than a byte.
  std::uint64_t unit_bits = 8;
  /// The most units that one slice may hold, whatever the slice size.
  std::uint64_t max_units = UINT64_MAX;
  /// If set, slices begin on multiples of it, however small they are meant to be.
  std::uint64_t grain = 0;
  Stage stage = Stage::kNone;
  FusionKey fusion_key{};
  /// Replaces the limits that pop is given.
  std::optional<SliceLimits> limits{};
};

struct Segment {
  OperationId operation = 0;
  std::uint64_t offset = 0;
  std::uint64_t units = 0;
  bool operator==(const Segment&) const = default;
};

struct Slice {
  std::vector<Segment> segments;
  /// The expected cost of sending it.
  std::size_t bytes = 0;
  Stage stage = Stage::kNone;
  bool operator==(const Slice&) const = default;
};

enum class Policy : std::uint8_t { kPriority, kFifo };

class SliceQueue {
 public:
  /// One slice in this many goes to the oldest operation, so that no priority starves.
  static constexpr std::uint64_t kOldestEvery = 64;

  explicit SliceQueue(Policy policy) : policy_(policy) {}

  void push(const QueuedOperation& operation);
  [[nodiscard]] bool empty() const { return entries_.empty(); }

  /// The next slice; equal priorities go in the order pushed. The queue must not be empty.
  Slice pop(SliceLimits limits);

  /// Of the most urgent operation; under Policy::kFifo, 0. The queue must not be empty.
  [[nodiscard]] int top_priority() const { return static_cast<int>(-order_.begin()->first); }

  /// The cost of the first segment that pop would return.
  [[nodiscard]] std::size_t next_bytes(SliceLimits limits) const;

 private:
  struct Entry {
    QueuedOperation operation;
    std::uint64_t sent_units = 0;
    [[nodiscard]] std::uint64_t left() const { return operation.units - sent_units; }
  };
  using Arrival = std::uint64_t;
  using Place = std::pair<std::int64_t, Arrival>;

  [[nodiscard]] Place place_of(const QueuedOperation& operation, Arrival arrival) const;
  [[nodiscard]] Place place_in_stage(const QueuedOperation& operation, Arrival arrival) const;
  /// The one whose turn it is, and the one that gets the slice.
  [[nodiscard]] Arrival next_turn() const;
  [[nodiscard]] Arrival served_for(Arrival turn) const;
  void take(Arrival arrival, std::uint64_t units, Slice& slice);
  void fuse(const FusionKey& key, std::uint64_t room_units, Slice& slice);

  Policy policy_;
  std::map<Arrival, Entry> entries_;
  std::set<Place> order_;
  std::map<Stage, std::set<Place>> stages_;
  Arrival arrivals_ = 0;
  std::uint64_t slices_since_oldest_ = 0;
};

}  // namespace gradwire

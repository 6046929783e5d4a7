// Gives every rank the same sequence of slices, although each learns of new operations at its own
// time.
//
// Slices are numbered in the order of issue. A rank that enters a negotiation vote promises not
// to pass some position until the vote ends, and the vote's operations enter the queue at the
// highest position promised, which no rank can have passed. If the queue runs dry before that,
// which it does at the same position everywhere, they enter at once.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "scheduler/slice_queue.hpp"

namespace gradwire {

class SliceOrder {
 public:
  explicit SliceOrder(Policy policy) : policy_(policy), queue_(policy) {}

  /// Promises to issue at most `slack` more slices before the next admit, and returns the position.
  std::uint64_t promise(std::uint64_t slack);

  /// Ends the promise. Every rank passes the same arguments; `limits` apply from `position` on.
  void admit(std::uint64_t position, std::vector<QueuedOperation> operations, SliceLimits limits);

  /// Whether any operation, admitted or about to be, has slices left.
  [[nodiscard]] bool empty() const { return queue_.empty(); }
  /// Whether pop may be called.
  [[nodiscard]] bool ready() const { return !empty() && position_ < promised_; }
  [[nodiscard]] std::size_t next_bytes() const { return queue_.next_bytes(limits_); }
  /// Of the most urgent operation, admitted or about to be. It must not be empty.
  [[nodiscard]] int top_priority() const;
  [[nodiscard]] std::uint64_t position() const { return position_; }

  Slice pop();

 private:
  struct Batch {
    std::uint64_t position;
    std::vector<QueuedOperation> operations;
    SliceLimits limits;
    int top_priority;
  };

  void enter_due_batches();

  Policy policy_;
  SliceQueue queue_;
  SliceLimits limits_;
  std::deque<Batch> batches_;
  std::uint64_t position_ = 0;
  std::uint64_t promised_ = UINT64_MAX;
};

}  // namespace gradwire

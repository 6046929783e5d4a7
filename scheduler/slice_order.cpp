#include "scheduler/slice_order.hpp"

#include <algorithm>
#include <climits>
#include <utility>

namespace gradwire {

std::uint64_t SliceOrder::promise(std::uint64_t slack) {
  promised_ = position_ + slack;
  return promised_;
}

void SliceOrder::admit(std::uint64_t position, std::vector<QueuedOperation> operations,
                       SliceLimits limits) {
  promised_ = UINT64_MAX;
  int top_priority = INT_MIN;
  for (const QueuedOperation& operation : operations) {
    top_priority = std::max(top_priority, policy_ == Policy::kFifo ? 0 : operation.priority);
  }
  batches_.push_back({position, std::move(operations), limits, top_priority});
  enter_due_batches();
}

int SliceOrder::top_priority() const {
  int top = queue_.top_priority();
  for (const Batch& batch : batches_) top = std::max(top, batch.top_priority);
  return top;
}

Slice SliceOrder::pop() {
  Slice slice = queue_.pop(limits_);
  ++position_;
  enter_due_batches();
  return slice;
}

void SliceOrder::enter_due_batches() {
  while (!batches_.empty() && (queue_.empty() || batches_.front().position <= position_)) {
    for (const QueuedOperation& operation : batches_.front().operations) queue_.push(operation);
    limits_ = batches_.front().limits;
    batches_.pop_front();
  }
}

}  // namespace gradwire

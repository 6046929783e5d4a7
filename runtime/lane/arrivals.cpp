#include "runtime/lane/arrivals.hpp"

#include <algorithm>
#include <climits>

#include "collectives/device/context.hpp"

namespace gradwire {

void Arrivals::add(const std::shared_ptr<Operation>& operation) {
  by_source_[operation->readiness->source()].push_back(operation);
  operation->hurry = [this, hurried = operation.get()] { hurried_.insert(hurried); };
}

void Arrivals::forget(Operation& operation) {
  operation.hurry = nullptr;
  unqueued_.erase({operation.descriptor.priority, &operation});
  hurried_.erase(&operation);
}

std::size_t Arrivals::count_hurried(const Queue& operations) const {
  std::size_t count = 0;
  int least_priority = unqueued_.empty() ? INT_MAX : unqueued_.begin()->first;
  for (std::size_t i = 0; i < operations.size() && !hurried_.empty(); ++i) {
    const Operation* const operation = operations[i].get();
    if (operation->descriptor.priority > least_priority) continue;
    least_priority = operation->descriptor.priority;
    if (hurried_.contains(operation)) count = i + 1;
  }
  return count;
}

Arrivals::Operations Arrivals::take_ready(bool streams_can_wait) {
  // Asking may throw, so nothing is removed until all have answered.
  std::vector<std::pair<const void*, bool>> found;
  for (const auto& [source, operations] : by_source_) {
    const std::size_t hurried = streams_can_wait ? count_hurried(operations) : 0;
    bool is_computed = true;
    for (std::size_t i = 0; i < operations.size(); ++i) {
      is_computed = is_computed && operations[i]->readiness->has_come();
      if (!is_computed && i >= hurried) break;
      found.emplace_back(source, is_computed);
    }
  }
  Operations ready;
  for (const auto& [source, is_computed] : found) {
    Queue& operations = by_source_.at(source);
    Operation& operation = *ready.emplace_back(std::move(operations.front()));
    operations.pop_front();
    if (operations.empty()) by_source_.erase(source);
    if (is_computed) operation.readiness.reset();
    unqueued_.emplace(operation.descriptor.priority, &operation);
  }
  return ready;
}

bool Arrivals::has_hurried_slices() const {
  return std::ranges::any_of(hurried_, [](const Operation* operation) {
    return operation->agreed_at != TimePoint::max();
  });
}

Arrivals::Operations Arrivals::waiting() const {
  Operations all;
  for (const auto& [source, operations] : by_source_) {
    all.insert(all.end(), operations.begin(), operations.end());
  }
  return all;
}

}  // namespace gradwire

#include "runtime/lane/arrivals.hpp"

#include "collectives/device/context.hpp"

namespace gradwire {

void Arrivals::add(const std::shared_ptr<Operation>& operation) {
  by_source_[operation->readiness->source()].push_back(operation);
}

Arrivals::Operations Arrivals::take_ready() {
  // Asking may throw, so nothing is removed until all have answered.
  Operations ready;
  for (const auto& [source, operations] : by_source_) {
    for (const auto& operation : operations) {
      if (!operation->readiness->has_come()) break;
      ready.push_back(operation);
    }
  }
  for (const auto& operation : ready) {
    const auto found = by_source_.find(operation->readiness->source());
    found->second.pop_front();
    if (found->second.empty()) by_source_.erase(found);
    operation->readiness.reset();
  }
  return ready;
}

Arrivals::Operations Arrivals::waiting() const {
  Operations all;
  for (const auto& [source, operations] : by_source_) {
    all.insert(all.end(), operations.begin(), operations.end());
  }
  return all;
}

}  // namespace gradwire

#include "runtime/lane/norm_gate.hpp"

#include <algorithm>
#include <utility>

namespace gradwire {
namespace {

bool concerns_a_norm(const Operation& operation) {
  return operation.descriptor.in_norm || operation.descriptor.kind == OpKind::kNorm;
}

}  // namespace

void NormGate::add(const Operation& operation) {
  if (!concerns_a_norm(operation)) return;
  Set behind;
  if (operation.descriptor.in_norm) {
    for (const Operation* norm : norms_) {
      if (std::ranges::binary_search(norm->descriptor.members, operation.name)) behind.insert(norm);
    }
    members_[operation.name] = &operation;
  } else {
    for (const std::string& name : operation.descriptor.members) {
      if (const auto found = members_.find(name); found != members_.end()) {
        behind.insert(found->second);
      }
    }
    norms_.insert(&operation);
  }
  if (!behind.empty()) blocked_.push_back({&operation, std::move(behind)});
}

bool NormGate::keeps(const std::shared_ptr<Operation>& operation) {
  const auto found = std::ranges::find(blocked_, operation.get(), &Blocked::operation);
  if (found == blocked_.end()) return false;
  if (found->behind.empty()) {
    blocked_.erase(found);
    return false;
  }
  found->kept = operation;
  return true;
}

void NormGate::settle(const Operation& operation) {
  if (!concerns_a_norm(operation)) return;
  norms_.erase(&operation);
  const auto member = members_.find(operation.name);
  if (member != members_.end() && member->second == &operation) members_.erase(member);
  std::erase_if(blocked_, [&](const Blocked& one) { return one.operation == &operation; });
  for (Blocked& one : blocked_) one.behind.erase(&operation);
}

NormGate::Operations NormGate::take_ready() {
  const auto is_ready = [](const Blocked& one) { return one.kept && one.behind.empty(); };
  Operations ready;
  for (const Blocked& one : blocked_) {
    if (is_ready(one)) ready.push_back(one.kept);
  }
  std::erase_if(blocked_, is_ready);
  return ready;
}

NormGate::Operations NormGate::waiting() const {
  Operations kept;
  for (const Blocked& one : blocked_) {
    if (one.kept) kept.push_back(one.kept);
  }
  return kept;
}

}  // namespace gradwire

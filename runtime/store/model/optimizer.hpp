// Checks an Optimizer, and fills in the defaults that depend on its kind.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "gradwire/store.hpp"

namespace gradwire::store {

/// Resolved, and shared by the keys that it updates.
using OptimizerPointer = std::shared_ptr<const Optimizer>;

/// A copy with lr, weight_decay and eps set. Throws InvalidArgument for a value out of range, or
/// for an option that was changed although the kind does not have it. A piecewise schedule's
/// values are the rates themselves, so it replaces lr with its own base rate.
Optimizer resolve(Optimizer optimizer);

/// Throws InvalidArgument unless `value` is finite and not negative.
void require_non_negative(std::string_view name, double value);

inline bool is_rowwise(const Optimizer& optimizer) {
  return optimizer.kind == OptimizerKind::kRowwiseAdagrad;
}

/// Throws InvalidArgument for integers, and for a row-wise optimizer on a dense key.
void require_updatable(const KeyDescription& key, const Optimizer& optimizer);

/// The arrays that the optimizer, if any, keeps beside the key's values, under torch.optim's names.
std::vector<std::string_view> state_names(const KeyDescription& key, const Optimizer* optimizer);

}  // namespace gradwire::store

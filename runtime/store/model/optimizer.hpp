// Checks an Optimizer, and fills in the defaults that depend on its kind.
#pragma once

#include <string_view>
#include <vector>

#include "gradwire/store_optimizer.hpp"

namespace gradwire::store {

/// A copy with lr, weight_decay and eps set. Throws InvalidArgument for a value out of range, or
/// for an option that was changed although the kind does not have it. A piecewise schedule's
/// values are the rates themselves, so it replaces lr with its own base rate.
Optimizer resolve(Optimizer optimizer);

/// Throws InvalidArgument unless `value` is finite and not negative.
void require_non_negative(std::string_view name, double value);

/// The arrays that the optimizer keeps beside a key's values, under torch.optim's names.
std::vector<std::string_view> state_names(const Optimizer& optimizer);

/// How many of the state arrays, from the first, carry over when `next` replaces `previous`.
std::size_t state_arrays_kept(const std::optional<Optimizer>& previous, const Optimizer& next);

}  // namespace gradwire::store

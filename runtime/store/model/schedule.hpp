// The learning rate of a round, as a pure function of the base rate and the round's number.
#pragma once

#include <cstdint>

#include "gradwire/store_optimizer.hpp"

namespace gradwire::store {

/// The rate of the update that follows `rounds` completed ones. A base rate of 0 gives 0.
double scheduled_rate(const Schedule& schedule, double lr, std::int64_t rounds);

/// The base rate at which a piecewise schedule gives exactly its values: the first that is not 0.
/// Another base rate scales them all.
double piecewise_base_rate(const Schedule& schedule);

}  // namespace gradwire::store

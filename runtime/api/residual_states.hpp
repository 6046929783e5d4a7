// Residuals as their users hold them: copying them out of the runtime and into it, adding them up,
// and gathering them. All of it runs on the caller's thread, with no lock held.
#pragma once

#include <optional>
#include <vector>

#include "gradwire/group.hpp"
#include "runtime/residuals/table.hpp"

namespace gradwire {

/// Copies what was taken from the table under the driver's lock, and lets go of it under that lock.
CompressionState copy_out(ResidualTable::Arrays& arrays, Driver& driver);

/// Throws InvalidArgument for an inf or a NaN.
void require_finite(const CompressionState& state);
ResidualTable::Arrays as_arrays(CompressionState state);

struct WeightedState {
  const CompressionState* state;
  double weight;
};
/// In float64. Throws InvalidArgument if the terms differ on the size of a residual.
CompressionState weighted_sum(const std::vector<WeightedState>& terms);
/// What `rank` of `size` ranks takes of gathered states: its own, or an even share of their sum.
CompressionState share_of_gathered(const std::vector<CompressionState>& states, int rank, int size);

/// Collective. See Group::gather_compression_state.
std::vector<CompressionState> gather_states(Group& group, CompressionState own,
                                            std::optional<int> root);

}  // namespace gradwire

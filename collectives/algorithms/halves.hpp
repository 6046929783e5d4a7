// An uncompressed allreduce as two collectives, so that something can be learnt from the sums
// before the results go back. Together they give the bits of allreduce_dense, and move its bytes.
// Owners are fixed (see shards.hpp), so the two need not be cut into the same slices.
#pragma once

#include <vector>

#include "collectives/algorithms/reduction.hpp"
#include "collectives/exchange.hpp"

namespace gradwire {

/// For each rank, the runs of a slice that it owns. None is empty.
using RunsByOwner = std::vector<std::vector<DenseRun>>;

/// Reduces the inputs. Only the outputs of this rank's own runs are written, and they must exist.
Task sum_at_owners(Exchange& exchange, Reduction reduction, RunsByOwner runs);

/// Sends the inputs of this rank's own runs to all, and fills the outputs of the others.
Task spread_from_owners(Exchange& exchange, Reduction reduction, RunsByOwner runs);

}  // namespace gradwire

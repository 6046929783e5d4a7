// Allreduce of one uncompressed slice in two levels: within each host of Fabric::levels, then
// across them. It moves as few bytes as the direct exchange. With G ranks on each of H hosts a rank
// sends 2(G + H - 2) messages, where the direct exchange takes 2(GH - 1).
#pragma once

#include <span>
#include <vector>

#include "collectives/algorithms/partition.hpp"
#include "collectives/algorithms/reduction.hpp"
#include "collectives/exchange.hpp"

namespace gradwire {

/// `run` has an input and an output.
Task allreduce_two_level(Exchange& exchange, Reduction reduction, DenseRun run);

/// The ranks in the order in which their parts should lie in a slice.
std::vector<int> owners_in_turn(const Topology& levels);

// Its two halves. `parts` has each rank's range of `run`, and outlives the task.

/// Writes this rank's part of the output.
Task sum_two_level(Exchange& exchange, Reduction reduction, DenseRun run,
                   std::span<const Range> parts);
/// Fills in the other parts of the output.
Task spread_two_level(Exchange& exchange, Reduction reduction, DenseRun run,
                      std::span<const Range> parts);

}  // namespace gradwire

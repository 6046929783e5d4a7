// Allreduce of one uncompressed slice in two levels: within each host of Fabric::levels, then
// across them. It moves as few bytes as the direct exchange. With G ranks on each of H hosts a rank
// sends 2(G + H - 2) messages, where the direct exchange takes 2(GH - 1).
#pragma once

#include "collectives/algorithms/reduction.hpp"
#include "collectives/exchange.hpp"

namespace gradwire {

/// `run` has an input and an output.
Task allreduce_two_level(Exchange& exchange, Reduction reduction, DenseRun run);

}  // namespace gradwire

// Dense allreduce on several hosts, for a rank with neighbours, through its host's shared ring.
// Between hosts it sends the messages of collect_parts and spread_parts, so hosts with a single
// rank use those.
#pragma once

#include "collectives/algorithms/reduction.hpp"
#include "collectives/exchange.hpp"

namespace gradwire {

/// The run has elements, an input and an output. The transport sees neither.
Task allreduce_hierarchical(Exchange& exchange, Reduction reduction, DenseRun run);

}  // namespace gradwire

// Dense allreduce for a group whose ranks are all on one host, through its shared ring.
#pragma once

#include "collectives/algorithms/reduction.hpp"
#include "collectives/exchange.hpp"

namespace gradwire {

/// The run has elements, an input and an output, and may be larger than the ring.
Task allreduce_within_host(Exchange& exchange, Reduction reduction, DenseRun run);

}  // namespace gradwire

// One slice of each collective other than allreduce.
//
// In all of them every rank hears from a peer before its slice ends, if only with an empty message.
// Otherwise a rank that only sends would run ahead, and bury urgent slices in its sockets.
#pragma once

#include <vector>

#include "collectives/algorithms/reduction.hpp"
#include "collectives/exchange.hpp"

namespace gradwire {

/// Bytes of a caller's tensor. On a rank that has joined, `data` is null and they are dropped.
struct Region {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  /// Whether the transport may touch them: see TensorView::owner.
  bool owned = false;
};

/// `inputs` matter on the root only. Several regions are packed into one buffer.
Task broadcast(Exchange& exchange, int root, std::vector<Region> inputs,
               std::vector<Region> outputs);

/// `outputs` has a region for each rank.
Task allgather(Exchange& exchange, Region input, std::vector<Region> outputs);

/// `parts` has a run for each rank. Only this rank's needs an output.
Task reduce_scatter(Exchange& exchange, Reduction reduction, std::vector<DenseRun> parts);

/// `inputs` and `outputs` have a region for each rank.
Task alltoall(Exchange& exchange, std::vector<Region> inputs, std::vector<Region> outputs);

}  // namespace gradwire

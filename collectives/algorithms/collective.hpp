// One uncompressed slice of any collective, described apart from how and where it is carried out.
#pragma once

#include <cstdint>
#include <vector>

#include "collectives/algorithms/movement.hpp"

namespace gradwire {

/// An allreduce and a broadcast have an input and an output for each fused tensor. The others have
/// a region for each rank, except for an allgather's one input and a reduce-scatter's one output.
struct Collective {
  enum Kind : std::uint8_t { kAllreduce, kBroadcast, kAllgather, kReduceScatter, kAlltoall };

  Kind kind = kAllreduce;
  Reduction reduction{};
  int root = 0;
  /// Asks for the transport's own allreduce.
  bool by_library = false;
  std::vector<Region> inputs{};
  std::vector<Region> outputs{};
  /// See DenseRun.
  bool outgrows_cache = false;
};

/// The regions are in host memory.
Task run_on_host(Exchange& exchange, Collective collective);

/// Finishes an allreduce, a broadcast or an allgather of one tensor, given every rank's input.
void finish_from_inputs(Fabric& fabric, const Collective& collective,
                        std::vector<ConstBytes> inputs);

}  // namespace gradwire

// The one place that chooses how a slice of an allreduce travels. It depends only on what all ranks
// of a group know alike, so they choose alike.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gradwire {

enum class Algorithm : std::uint8_t {
  kOneHop,        // every rank sends all of the slice to every other, and adds
  kTwoHops,       // each part goes to its owner, and the sum comes back
  kWithinHost,    // through the shared memory of the only host
  kHierarchical,  // through each host's shared memory, and in two hops between hosts
  kTwoLevel,      // by messages within each host or group of hosts, then across them
  kLibrary,       // the transport's own allreduce
};

enum class Payload : std::uint8_t {
  kDense,
  kDenseHalf,  // only the way to the owners, or only the way back
  kCoded,
  kCodedAlike,  // whatever its size: over NCCL, or in a codec whose owners round their sums
};

struct AllreduceCase {
  int ranks = 1;
  int hosts = 1;
  /// Of the slice, as it travels.
  std::size_t bytes = 0;
  Payload payload = Payload::kDense;
  /// Whether a dense sum has two levels: see Topology::in_levels.
  bool two_level = false;
  /// Whether the slice may use shared memory on some host.
  bool shared_memory = false;
  /// Whether the user asks for the transport's allreduce, and that can take the slice.
  bool by_library = false;
};

Algorithm choose_algorithm(const AllreduceCase& given);

}  // namespace gradwire

// Everything through which the slices of one group travel.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "collectives/buffer_pool.hpp"
#include "collectives/shm/shared_ring.hpp"
#include "collectives/topology.hpp"
#include "collectives/transport/transport.hpp"

namespace gradwire {

/// The steps of a collective, which keep its messages apart.
enum class Phase : std::uint8_t { kToProxy, kToOwner, kFromOwner, kFromProxy };

inline constexpr int kTagsPerSlice = 4;

/// The slices that may be in flight in one group, counted from the oldest. A long link needs
/// hundreds. MPI promises only 32,767 tags, though all that are in use have millions.
inline int max_slices_in_flight(const Transport& transport) {
  return transport.max_tag() >= 1 << 22 ? static_cast<int>(SharedRing::kMaxLeases) : 64;
}
inline int tags_per_group(const Transport& transport) {
  return max_slices_in_flight(transport) * kTagsPerSlice;
}

struct Fabric {
  Fabric(Transport& over, std::vector<int> members, const Topology& placed, int tag_block)
      : transport(over),
        job_ranks(std::move(members)),
        placement(placed),
        route(placed.two_level() ? placed : placed.flattened()),
        levels(placed.in_levels()),
        max_slices(static_cast<std::size_t>(max_slices_in_flight(over))),
        first_tag(tag_block * tags_per_group(over)) {}

  Transport& transport;
  /// The transport's rank for each position in the group.
  std::vector<int> job_ranks;
  Topology placement;
  /// How messages are routed. On a single host a proxy would only add a hop, so there is none.
  Topology route;
  Topology levels;
  std::size_t max_slices;
  int first_tag;
  /// Present if shared memory is in use and this rank has neighbours.
  std::optional<SharedRing> ring;
  /// Whether any host has one. A rank alone on its host must then send what those expect.
  bool rings_in_use = false;
  BufferPool pool;
};

}  // namespace gradwire

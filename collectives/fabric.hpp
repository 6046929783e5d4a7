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

/// The slices that may be in flight in one group, counted from the oldest.
inline constexpr std::size_t kMaxSlicesInFlight = SharedRing::kMaxLeases;
inline constexpr int kTagsPerSlice = 4;
inline constexpr int kTagsPerGroup = static_cast<int>(kMaxSlicesInFlight) * kTagsPerSlice;

struct Fabric {
  Fabric(Transport& over, std::vector<int> members, const Topology& placed, int tags_from)
      : transport(over),
        job_ranks(std::move(members)),
        placement(placed),
        route(placed.two_level() ? placed : placed.flattened()),
        levels(placed.in_levels()),
        first_tag(tags_from) {}

  Transport& transport;
  /// The transport's rank for each position in the group.
  std::vector<int> job_ranks;
  Topology placement;
  /// How messages are routed. On a single host a proxy would only add a hop, so there is none.
  Topology route;
  Topology levels;
  int first_tag;
  /// Present if shared memory is in use and this rank has neighbours.
  std::optional<SharedRing> ring;
  /// Whether any host has one. A rank alone on its host must then send what those expect.
  bool rings_in_use = false;
  BufferPool pool;
};

}  // namespace gradwire

// The sizes of this host's caches, which are the same for all its ranks.
#pragma once

#include <cstddef>

namespace gradwire {

struct Caches {
  /// What a core has to itself, and what it shares with others.
  std::size_t core_bytes;
  std::size_t shared_bytes;
};

const Caches& caches();

/// With its input, and the same on a neighbour, a result of this size fills the shared cache.
std::size_t beyond_cache_bytes();

}  // namespace gradwire

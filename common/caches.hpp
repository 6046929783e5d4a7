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

}  // namespace gradwire

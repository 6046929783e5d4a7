// The three message patterns that the collectives are made of. Rank r owns part r of a slice.
//
// An owner hears from every host directly, and not along a ring. That moves as few bytes, takes
// one hop, and lets it add in an order that does not depend on how the slice was cut.
#pragma once

#include <vector>

#include "collectives/algorithms/reducer.hpp"
#include "collectives/exchange.hpp"

namespace gradwire {

/// Brings each part's blocks to its owner, adding those of a host before they leave it. Fills
/// `blocks` with what Reducer::finish takes for this rank's part, if that is active.
Task collect_parts(Exchange& exchange, Reducer& reducer, std::vector<ConstBytes>& blocks);

/// A part on its way from its owner to all.
struct SpreadPart {
  bool active = false;
  /// Where it is received. Unused for this rank's own.
  Bytes room{};
  /// Given for this rank's own, and filled in for the others.
  ConstBytes block{};
};

/// Gives every rank every active part, over each host's link once. The ranks of `skipped_host`, a
/// host of the route, take no part.
Task spread_parts(Exchange& exchange, std::vector<SpreadPart>& parts, int skipped_host = -1);

/// Every rank sends its only part to every other, and adds them all: one hop instead of two.
Task swap_whole(Exchange& exchange, Reducer& reducer);

/// Adds every rank's block of the only part, in the order of every other path.
void add_whole(const Topology& route, Reducer& reducer, std::vector<ConstBytes> blocks);

}  // namespace gradwire

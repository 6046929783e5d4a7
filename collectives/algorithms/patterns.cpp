#include "collectives/algorithms/patterns.hpp"

namespace gradwire {
namespace {

// The blocks of one part, in the order of the sum: this rank's own among those being received.
class Addends {
 public:
  void add_own(ConstBytes block) {
    own_ = block;
    incoming_.push_back(nullptr);
  }
  void expect(const Incoming& incoming) { incoming_.push_back(&incoming); }
  [[nodiscard]] bool empty() const { return incoming_.empty(); }

  [[nodiscard]] std::vector<ConstBytes> blocks() const {
    std::vector<ConstBytes> all;
    all.reserve(incoming_.size());
    for (const Incoming* incoming : incoming_) {
      all.push_back(incoming != nullptr ? incoming->bytes() : own_);
    }
    return all;
  }

 private:
  ConstBytes own_;
  std::vector<const Incoming*> incoming_;
};

// Leaves in `partials` this host's sum of each part that this rank is the proxy for.
Task add_within_host(Exchange& exchange, Reducer& reducer, std::vector<ConstBytes>& partials) {
  const Topology& route = exchange.fabric().route;
  std::vector<Addends> addends(partials.size());
  for (int owner = 0; owner < route.size(); ++owner) {
    if (!reducer.is_active(owner)) continue;
    if (!route.is_proxy_for(owner)) {
      exchange.send(route.proxy(route.host(), owner), Phase::kToProxy, reducer.contribute(owner));
      continue;
    }
    Addends& of_part = addends[static_cast<std::size_t>(owner)];
    for (const int peer : route.neighbours()) {
      if (peer == route.rank()) {
        of_part.add_own(reducer.contribute(owner));
      } else {
        of_part.expect(
            exchange.receive(peer, Phase::kToProxy, reducer.room_for(owner, Level::kRank)));
      }
    }
  }
  co_await exchange.transfers();
  for (std::size_t owner = 0; owner < addends.size(); ++owner) {
    if (addends[owner].empty()) continue;
    partials[owner] = reducer.merge(static_cast<int>(owner), addends[owner].blocks());
  }
}

}  // namespace

Task collect_parts(Exchange& exchange, Reducer& reducer, std::vector<ConstBytes>& blocks) {
  const Topology& route = exchange.fabric().route;
  const int me = route.rank();
  std::vector<ConstBytes> partials;
  if (route.two_level()) {
    partials.resize(static_cast<std::size_t>(route.size()));
    co_await add_within_host(exchange, reducer, partials);
  }
  const auto block_for = [&](int owner) {
    return route.two_level() ? partials[static_cast<std::size_t>(owner)]
                             : reducer.contribute(owner);
  };

  // Each rank begins with its successor, so that they do not all flood one link at a time.
  for (int step = 1; step < route.size(); ++step) {
    const int owner = (me + step) % route.size();
    if (reducer.is_active(owner) && route.is_proxy_for(owner)) {
      exchange.send(owner, Phase::kToOwner, block_for(owner));
    }
  }
  Addends addends;
  for (int host = 0; host < route.hosts() && reducer.is_active(me); ++host) {
    if (host == route.host()) {
      addends.add_own(block_for(me));
    } else {
      const Bytes room = reducer.room_for(me, route.two_level() ? Level::kHost : Level::kRank);
      addends.expect(exchange.receive(route.proxy(host, me), Phase::kToOwner, room));
    }
  }
  co_await exchange.transfers();
  blocks = addends.blocks();
}

Task spread_parts(Exchange& exchange, std::vector<SpreadPart>& parts, int skipped_host) {
  const Topology& route = exchange.fabric().route;
  const int me = route.rank();
  const auto part = [&](int owner) -> SpreadPart& {
    return parts[static_cast<std::size_t>(owner)];
  };
  const auto pass_to_neighbours = [&](ConstBytes block) {
    for (const int peer : route.neighbours()) {
      if (peer != me) exchange.send(peer, Phase::kFromProxy, block);
    }
  };

  std::vector<const Incoming*> incoming(parts.size());
  for (int owner = 0; owner < route.size(); ++owner) {
    if (owner == me || !part(owner).active || !route.is_proxy_for(owner)) continue;
    incoming[static_cast<std::size_t>(owner)] =
        &exchange.receive(owner, Phase::kFromOwner, part(owner).room);
  }
  for (int step = 1; step < route.hosts() && part(me).active; ++step) {
    const int host = (route.host() + step) % route.hosts();
    if (host != skipped_host) {
      exchange.send(route.proxy(host, me), Phase::kFromOwner, part(me).block);
    }
  }
  co_await exchange.transfers();

  // Both ends walk the owners in the same order, which is what pairs these messages up.
  for (int owner = 0; owner < route.size(); ++owner) {
    if (!part(owner).active) continue;
    const Incoming*& received = incoming[static_cast<std::size_t>(owner)];
    if (route.is_proxy_for(owner)) {
      pass_to_neighbours(owner == me ? part(me).block : received->bytes());
    } else {
      received =
          &exchange.receive(route.proxy(route.host(), owner), Phase::kFromProxy, part(owner).room);
    }
  }
  co_await exchange.transfers();
  for (std::size_t owner = 0; owner < parts.size(); ++owner) {
    if (incoming[owner] != nullptr) parts[owner].block = incoming[owner]->bytes();
  }
}

Task swap_whole(Exchange& exchange, Reducer& reducer) {
  const Topology& route = exchange.fabric().route;
  const ConstBytes own = reducer.contribute(0);
  Addends addends;
  for (int peer = 0; peer < route.size(); ++peer) {
    if (peer == route.rank()) {
      addends.add_own(own);
      continue;
    }
    exchange.send(peer, Phase::kToOwner, own);
    addends.expect(exchange.receive(peer, Phase::kToOwner, reducer.room_for(0, Level::kRank)));
  }
  co_await exchange.transfers();
  add_whole(route, reducer, addends.blocks());
}

void add_whole(const Topology& route, Reducer& reducer, std::vector<ConstBytes> blocks) {
  if (route.two_level()) {
    std::vector<ConstBytes> partials;
    for (int host = 0; host < route.hosts(); ++host) {
      std::vector<ConstBytes> of_host;
      for (const int rank : route.members(host)) {
        of_host.push_back(blocks[static_cast<std::size_t>(rank)]);
      }
      partials.push_back(reducer.merge(0, of_host));
    }
    blocks.swap(partials);
  }
  reducer.finish(0, blocks);
}

}  // namespace gradwire

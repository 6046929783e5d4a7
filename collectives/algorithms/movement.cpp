#include "collectives/algorithms/movement.hpp"

#include <utility>

#include "collectives/algorithms/dense_reducer.hpp"
#include "collectives/algorithms/partition.hpp"
#include "collectives/algorithms/patterns.hpp"

namespace gradwire {
namespace {

// Cutting a broadcast among the receivers adds a hop, which only larger slices earn back.
constexpr std::size_t kWholeBroadcastBytes = std::size_t{8} << 10;

ConstBytes source(Exchange& exchange, Region region) {
  return exchange.sendable({region.data, region.bytes}, region.owned);
}

Bytes sink(Exchange& exchange, Region region) {
  if (region.data == nullptr) return exchange.scratch(region.bytes);
  return exchange.receivable({region.data, region.bytes}, region.owned);
}

void copy_region(Region from, Region to) {
  if (to.data != nullptr) copy_bytes({from.data, from.bytes}, to.data);
}

std::size_t total_bytes(const std::vector<Region>& regions) {
  std::size_t bytes = 0;
  for (const Region& region : regions) bytes += region.bytes;
  return bytes;
}

// The root's neighbours get the whole slice from it. The ranks of other hosts each get a part, and
// spread it among themselves, so the slice leaves the root's host once.
class BroadcastPlan {
 public:
  BroadcastPlan(const Fabric& fabric, int root, std::size_t bytes)
      : route_(fabric.route),
        root_host_(route_.host_of(root)),
        whole_(fabric.placement.hosts() == 1 ||
               bytes * static_cast<std::size_t>(route_.size()) <= kWholeBroadcastBytes),
        parts_(static_cast<std::size_t>(route_.size()), Range{0, bytes}) {
    const int owners = route_.size() - static_cast<int>(route_.members(root_host_).size());
    int index = 0;
    for (int rank = 0; rank < route_.size(); ++rank) {
      if (spreads(rank)) parts_[static_cast<std::size_t>(rank)] = part_of(bytes, owners, index++);
    }
  }

  [[nodiscard]] int root_host() const { return root_host_; }
  [[nodiscard]] bool spreads(int rank) const {
    return !whole_ && route_.host_of(rank) != root_host_;
  }
  /// What `rank` gets from the root.
  template <class Span>
  [[nodiscard]] Span part(Span slice, int rank) const {
    const Range range = parts_[static_cast<std::size_t>(rank)];
    return slice.subspan(range.offset, range.count);
  }

 private:
  const Topology& route_;
  int root_host_;
  bool whole_;
  std::vector<Range> parts_;
};

Task send_broadcast(Exchange& exchange, std::vector<Region> inputs, std::vector<Region> outputs) {
  const Topology& route = exchange.fabric().route;
  ConstBytes slice;
  if (inputs.size() == 1) {
    slice = source(exchange, inputs[0]);
  } else {
    const Bytes packed = exchange.scratch(total_bytes(inputs));
    std::byte* place = packed.data();
    for (const Region& input : inputs) {
      copy_bytes({input.data, input.bytes}, std::exchange(place, place + input.bytes));
    }
    slice = packed;
  }
  const BroadcastPlan plan(exchange.fabric(), route.rank(), slice.size());
  for (int peer = 0; peer < route.size(); ++peer) {
    if (peer == route.rank()) continue;
    exchange.send(peer, Phase::kToOwner, plan.part(slice, peer));
    exchange.receive(peer, Phase::kToProxy, {});
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) copy_region(inputs[i], outputs[i]);
  co_await exchange.transfers();
}

Task receive_broadcast(Exchange& exchange, int root, std::vector<Region> outputs) {
  const Topology& route = exchange.fabric().route;
  const bool packed = outputs.size() > 1;
  const Bytes slice = packed ? exchange.scratch(total_bytes(outputs)) : sink(exchange, outputs[0]);
  const BroadcastPlan plan(exchange.fabric(), root, slice.size());
  exchange.receive(root, Phase::kToOwner, plan.part(slice, route.rank()));
  co_await exchange.transfers();
  exchange.send(root, Phase::kToProxy, {});

  if (plan.spreads(route.rank())) {
    std::vector<SpreadPart> parts;
    for (int owner = 0; owner < route.size(); ++owner) {
      const Bytes part = plan.part(slice, owner);
      parts.push_back({plan.spreads(owner) && !part.empty(), part, part});
    }
    co_await spread_parts(exchange, parts, plan.root_host());
  }
  co_await exchange.transfers();
  if (!packed) co_return;
  std::byte* place = slice.data();
  for (const Region& output : outputs) {
    copy_region({std::exchange(place, place + output.bytes), output.bytes}, output);
  }
}

}  // namespace

Task broadcast(Exchange& exchange, int root, std::vector<Region> inputs,
               std::vector<Region> outputs) {
  exchange.traffic().hops = 2;
  if (exchange.fabric().route.rank() == root) {
    return send_broadcast(exchange, std::move(inputs), std::move(outputs));
  }
  return receive_broadcast(exchange, root, std::move(outputs));
}

Task allgather(Exchange& exchange, Region input, std::vector<Region> outputs) {
  const auto me = static_cast<std::size_t>(exchange.fabric().route.rank());
  std::vector<SpreadPart> parts(outputs.size(), SpreadPart{.active = true});
  for (std::size_t owner = 0; owner < parts.size(); ++owner) {
    if (owner != me) parts[owner].room = sink(exchange, outputs[owner]);
  }
  parts[me].block = source(exchange, input);
  copy_region(input, outputs[me]);
  co_await spread_parts(exchange, parts);
}

Task reduce_scatter(Exchange& exchange, Reduction reduction, std::vector<DenseRun> parts) {
  DenseReducer reducer(exchange, reduction, std::move(parts), /*skip_empty=*/false);
  std::vector<ConstBytes> blocks;
  co_await collect_parts(exchange, reducer, blocks);
  reducer.finish(exchange.fabric().route.rank(), blocks);
}

Task alltoall(Exchange& exchange, std::vector<Region> inputs, std::vector<Region> outputs) {
  const auto me = static_cast<std::size_t>(exchange.fabric().route.rank());
  for (std::size_t step = 1; step < inputs.size(); ++step) {
    const std::size_t from = (me + inputs.size() - step) % inputs.size();
    const std::size_t to = (me + step) % inputs.size();
    exchange.receive(static_cast<int>(from), Phase::kToOwner, sink(exchange, outputs[from]));
    exchange.send(static_cast<int>(to), Phase::kToOwner, source(exchange, inputs[to]));
  }
  copy_region(inputs[me], outputs[me]);
  co_await exchange.transfers();
}

}  // namespace gradwire

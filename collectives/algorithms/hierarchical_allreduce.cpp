#include "collectives/algorithms/hierarchical_allreduce.hpp"

#include <vector>

#include "collectives/algorithms/partition.hpp"
#include "collectives/algorithms/ring_lease.hpp"
#include "collectives/reduce/copy.hpp"
#include "common/wire.hpp"

namespace gradwire {
namespace {

// A rank's area mirrors the slice. It holds the rank's own values for the parts that a neighbour
// adds up, and the results for those that the rank deals with the owner about.
class HierarchicalSlice {
 public:
  HierarchicalSlice(Exchange& exchange, const Reduction& reduction, const DenseRun& run)
      : exchange_(exchange),
        placement_(exchange.fabric().placement),
        reduction_(reduction),
        run_(run),
        lease_(exchange, bytes_of({0, run.count}), /*stages=*/2) {
    inputs_.reserve(placement_.neighbours().size());
  }

  [[nodiscard]] RingLease& lease() { return lease_; }

  [[nodiscard]] Range part(int owner) const {
    return part_of(run_.count, placement_.size(), owner);
  }
  [[nodiscard]] bool is_mine(int owner) const {
    return placement_.is_proxy_for(owner) && part(owner).count > 0;
  }

  void share(Range range) {
    copy_across_cores({run_.input + skip(range), bytes_of(range)},
                      area(placement_.rank(), range).data());
    exchange_.traffic().sent_bytes += bytes_of(range);
  }

  void add_neighbours(Range range, std::byte* output) {
    inputs_.clear();
    for (const int peer : placement_.neighbours()) {
      inputs_.push_back(peer == placement_.rank() ? run_.input + skip(range)
                                                  : area(peer, range).data());
    }
    reduce(reduction_.first_step(), inputs_, range.count, output);
  }

  Task conclude_across_hosts();

  void copy_results() {
    for (int owner = 0; owner < placement_.size(); ++owner) {
      if (owner != placement_.rank()) copy_across_cores(result_area(owner), output(part(owner)));
    }
  }

  [[nodiscard]] std::byte* output(Range range) const { return run_.output + skip(range); }

 private:
  [[nodiscard]] std::size_t skip(Range range) const {
    return range.offset * size_of(reduction_.dtype);
  }
  [[nodiscard]] std::size_t bytes_of(Range range) const {
    return range.count * size_of(reduction_.dtype);
  }
  [[nodiscard]] Bytes area(int rank, Range range) const {
    return {lease_.area(rank) + skip(range), bytes_of(range)};
  }
  [[nodiscard]] Bytes result_area(int owner) const {
    return area(placement_.proxy(placement_.host(), owner), part(owner));
  }
  Bytes partial_room(Range range) {
    return exchange_.scratch(range.count * size_of(reduction_.partial_type()));
  }

  Exchange& exchange_;
  const Topology& placement_;
  Reduction reduction_;
  DenseRun run_;
  RingLease lease_;
  std::vector<const std::byte*> inputs_;
};

Task HierarchicalSlice::conclude_across_hosts() {
  const int me = placement_.rank();
  std::vector<const Incoming*> incoming;
  std::vector<const std::byte*> partials(static_cast<std::size_t>(placement_.hosts()));
  for (int step = 1; step <= placement_.size(); ++step) {
    const int owner = (me + step) % placement_.size();
    if (!is_mine(owner)) continue;
    const Bytes partial = partial_room(part(owner));
    add_neighbours(part(owner), partial.data());
    if (owner == me) {
      partials[static_cast<std::size_t>(placement_.host())] = partial.data();
    } else {
      exchange_.send(owner, Phase::kToOwner, partial);
    }
  }
  for (int host = 0; host < placement_.hosts() && is_mine(me); ++host) {
    if (host == placement_.host()) continue;
    incoming.push_back(
        &exchange_.receive(placement_.proxy(host, me), Phase::kToOwner, partial_room(part(me))));
    partials[static_cast<std::size_t>(host)] = incoming.back()->room.data();
  }
  co_await exchange_.transfers();

  for (int owner = 0; owner < placement_.size(); ++owner) {
    if (owner == me || !is_mine(owner)) continue;
    incoming.push_back(&exchange_.receive(owner, Phase::kFromOwner, area(me, part(owner))));
  }
  if (is_mine(me)) {
    const Bytes result = area(me, part(me));
    reduce(reduction_.last_step(true), partials, part(me).count, output(part(me)), result.data());
    for (int step = 1; step < placement_.hosts(); ++step) {
      const int host = (placement_.host() + step) % placement_.hosts();
      exchange_.send(placement_.proxy(host, me), Phase::kFromOwner, result);
    }
  }
  co_await exchange_.transfers();
  for (const Incoming* message : incoming) {
    WireReader::require(message->length == message->room.size());
  }
}

}  // namespace

Task allreduce_hierarchical(Exchange& exchange, Reduction reduction, DenseRun run) {
  const Topology& placement = exchange.fabric().placement;
  HierarchicalSlice slice(exchange, reduction, run);
  co_await slice.lease().room();
  for (int owner = 0; owner < placement.size(); ++owner) {
    if (!placement.is_proxy_for(owner)) slice.share(slice.part(owner));
  }
  co_await slice.lease().meet();
  co_await slice.conclude_across_hosts();
  co_await slice.lease().meet();
  slice.copy_results();
  slice.lease().release();
}

}  // namespace gradwire

#include "collectives/algorithms/two_level_allreduce.hpp"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "collectives/algorithms/partition.hpp"
#include "common/wire.hpp"

namespace gradwire {
namespace {

/// The elements on which this rank deals with `peer`.
struct Deal {
  int peer;
  Range range;
};

/// Memory that holds the elements from `first` on.
template <class Span>
struct Elements {
  Span bytes;
  std::size_t first;
  std::size_t element_bytes;

  Span operator[](Range range) const {
    return bytes.subspan((range.offset - first) * element_bytes, range.count * element_bytes);
  }
};

// The slice is cut twice. Each host cuts it into a share for each of its ranks, which adds up the
// host's values there. The job cuts it into a part for each rank, which adds up the hosts' sums.
class TwoLevelSlice {
 public:
  TwoLevelSlice(Exchange& exchange, const Reduction& reduction, const DenseRun& run,
                std::span<const Range> parts)
      : exchange_(exchange),
        levels_(exchange.fabric().levels),
        me_(levels_.rank()),
        reduction_(reduction),
        run_(run),
        share_(share_of(me_)),
        part_(parts[me_]) {
    for (int step = 1; step <= levels_.size(); ++step) {
      deal(owners_, after_me(step), parts[after_me(step)], share_);
      deal(adders_, after_me(step), share_of(after_me(step)), part_);
    }
    const std::vector<int>& neighbours = levels_.neighbours();
    for (std::size_t step = 1; step < neighbours.size(); ++step) {
      const int peer = neighbours[(levels_.index_of(me_) + step) % neighbours.size()];
      neighbours_.push_back({peer, share_of(peer)});
    }
  }

  Task add_within_host();
  Task add_across_hosts();
  Task spread();

 private:
  /// Each rank begins with its successor, so that they do not all flood one link at a time.
  [[nodiscard]] int after_me(int step) const { return (me_ + step) % levels_.size(); }
  [[nodiscard]] Range share_of(int rank) const {
    const auto ranks = static_cast<int>(levels_.members(levels_.host_of(rank)).size());
    return part_of(run_.count, ranks, levels_.index_of(rank));
  }

  static void deal(std::vector<Deal>& deals, int peer, Range one, Range other) {
    const std::size_t begin = std::max(one.offset, other.offset);
    const std::size_t end = std::min(one.end(), other.end());
    if (begin < end) deals.push_back({peer, {begin, end - begin}});
  }

  const Elements<Bytes>& result() {
    const std::size_t element_bytes = size_of(reduction_.dtype);
    if (!result_) {
      result_ = {exchange_.receivable({run_.output, run_.count * element_bytes}, run_.owned), 0,
                 element_bytes};
    }
    return *result_;
  }
  Elements<Bytes> scratch(Range range, DType dtype) {
    return {exchange_.scratch(range.count * size_of(dtype)), range.offset, size_of(dtype)};
  }
  void send(int peer, Phase phase, ConstBytes bytes) {
    if (peer != me_ && !bytes.empty()) exchange_.send(peer, phase, bytes);
  }
  void receive(int peer, Phase phase, Bytes room) {
    if (peer != me_ && !room.empty()) incoming_.push_back(&exchange_.receive(peer, phase, room));
  }
  Task transfers() {
    co_await exchange_.transfers();
    for (const Incoming* message : std::exchange(incoming_, {})) {
      WireReader::require(message->length == message->room.size());
    }
  }

  Exchange& exchange_;
  const Topology& levels_;
  int me_;
  Reduction reduction_;
  DenseRun run_;
  Range share_;
  Range part_;
  /// The other ranks of this host, with their shares.
  std::vector<Deal> neighbours_;
  /// The ranks whose parts meet this rank's share, and those whose shares meet its part.
  std::vector<Deal> owners_;
  std::vector<Deal> adders_;

  Elements<Bytes> host_sum_{};
  std::optional<Elements<Bytes>> result_;
  std::vector<const Incoming*> incoming_;
};

Task TwoLevelSlice::add_within_host() {
  const std::size_t element_bytes = size_of(reduction_.dtype);
  const Elements<ConstBytes> input{
      exchange_.sendable({run_.input, run_.count * element_bytes}, run_.owned), 0, element_bytes};
  std::vector<const std::byte*> addends(levels_.neighbours().size(), input[share_].data());
  for (const auto& [peer, share] : neighbours_) {
    const Bytes room = scratch(share_, reduction_.dtype).bytes;
    addends[levels_.index_of(peer)] = room.data();
    receive(peer, Phase::kToProxy, room);
    send(peer, Phase::kToProxy, input[share]);
  }
  co_await transfers();
  host_sum_ = scratch(share_, reduction_.partial_type());
  if (share_.count > 0) {
    reduce(reduction_.first_step(), addends, share_.count, host_sum_.bytes.data());
  }
}

Task TwoLevelSlice::add_across_hosts() {
  std::vector<Elements<Bytes>> sums;
  std::vector<const std::byte*> addends;
  for (int host = 0; host < levels_.hosts() && part_.count > 0; ++host) {
    addends.push_back(sums.emplace_back(scratch(part_, reduction_.partial_type())).bytes.data());
  }
  for (const auto& [adder, range] : adders_) {
    const Bytes room = sums[levels_.host_of(adder)][range];
    if (adder == me_) copy_bytes(host_sum_[range], room.data());
    receive(adder, Phase::kToOwner, room);
  }
  for (const auto& [owner, range] : owners_) send(owner, Phase::kToOwner, host_sum_[range]);
  co_await transfers();

  if (part_.count > 0) {
    reduce(reduction_.last_step(true), addends, part_.count, result()[part_].data());
  }
}

Task TwoLevelSlice::spread() {
  for (const auto& [owner, range] : owners_) receive(owner, Phase::kFromOwner, result()[range]);
  for (const auto& [adder, range] : adders_) send(adder, Phase::kFromOwner, result()[range]);
  co_await transfers();
  for (const auto& [peer, share] : neighbours_) {
    receive(peer, Phase::kFromProxy, result()[share]);
    send(peer, Phase::kFromProxy, result()[share_]);
  }
  co_await transfers();
}

}  // namespace

// The hosts take the parts in turn, which puts a rank's part inside its share if they are alike.
std::vector<int> owners_in_turn(const Topology& levels) {
  std::vector<int> owners;
  owners.reserve(static_cast<std::size_t>(levels.size()));
  for (std::size_t index = 0; std::ssize(owners) < levels.size(); ++index) {
    for (int host = 0; host < levels.hosts(); ++host) {
      if (index < levels.members(host).size()) owners.push_back(levels.members(host)[index]);
    }
  }
  return owners;
}

Task allreduce_two_level(Exchange& exchange, Reduction reduction, DenseRun run) {
  const Topology& levels = exchange.fabric().levels;
  std::vector<Range> parts(static_cast<std::size_t>(levels.size()));
  int place = 0;
  for (const int owner : owners_in_turn(levels)) {
    parts[static_cast<std::size_t>(owner)] = part_of(run.count, levels.size(), place++);
  }
  TwoLevelSlice slice(exchange, reduction, run, parts);
  co_await slice.add_within_host();
  co_await slice.add_across_hosts();
  co_await slice.spread();
}

Task sum_two_level(Exchange& exchange, Reduction reduction, DenseRun run,
                   std::span<const Range> parts) {
  TwoLevelSlice slice(exchange, reduction, run, parts);
  co_await slice.add_within_host();
  co_await slice.add_across_hosts();
}

Task spread_two_level(Exchange& exchange, Reduction reduction, DenseRun run,
                      std::span<const Range> parts) {
  TwoLevelSlice slice(exchange, reduction, run, parts);
  co_await slice.spread();
}

}  // namespace gradwire

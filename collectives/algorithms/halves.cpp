#include "collectives/algorithms/halves.hpp"

#include <utility>

#include "collectives/algorithms/allreduce.hpp"
#include "collectives/algorithms/dense_reducer.hpp"
#include "collectives/algorithms/packing.hpp"
#include "collectives/algorithms/patterns.hpp"
#include "collectives/algorithms/two_level_allreduce.hpp"
#include "common/wire.hpp"

namespace gradwire {
namespace {

std::size_t own_rank(const Exchange& exchange) {
  return static_cast<std::size_t>(exchange.fabric().placement.rank());
}

DenseRun room_for(Exchange& exchange, DType dtype, std::size_t count) {
  std::byte* const room = count == 0 ? nullptr : exchange.scratch(count * size_of(dtype)).data();
  return {room, room, count, /*owned=*/true};
}

/// The runs' inputs as one: where they are, if they can be.
DenseRun joined_inputs(Exchange& exchange, const Reduction& reduction,
                       const std::vector<DenseRun>& runs) {
  if (runs.size() == 1 && runs[0].input != nullptr) return runs[0];
  const DenseRun packed = room_for(exchange, reduction.dtype, count_in(runs));
  pack(runs, reduction, packed.output);
  return packed;
}

Task sum_directly(Exchange& exchange, Reduction reduction, RunsByOwner runs) {
  const std::size_t me = own_rank(exchange);
  std::vector<DenseRun> parts;
  parts.reserve(runs.size());
  for (const auto& owned : runs) parts.push_back(joined_inputs(exchange, reduction, owned));
  const std::byte* const sums = parts[me].output;
  DenseReducer reducer(exchange, reduction, std::move(parts), /*skip_empty=*/true);
  std::vector<ConstBytes> blocks;
  co_await collect_parts(exchange, reducer, blocks);
  reducer.finish(static_cast<int>(me), blocks);
  unpack(sums, reduction.dtype, runs[me]);
}

Task spread_directly(Exchange& exchange, Reduction reduction, RunsByOwner runs) {
  const std::size_t me = own_rank(exchange);
  const auto is_received_in_place = [&](std::size_t owner) {
    return runs[owner].size() == 1 && runs[owner][0].output != nullptr && runs[owner][0].owned;
  };
  std::vector<SpreadPart> parts(runs.size());
  for (std::size_t owner = 0; owner < runs.size(); ++owner) {
    const std::size_t bytes = count_in(runs[owner]) * size_of(reduction.dtype);
    if (bytes == 0) continue;
    parts[owner].active = true;
    if (owner == me) {
      const DenseRun own = joined_inputs(exchange, reduction, runs[me]);
      parts[me].block = exchange.sendable({own.input, bytes}, own.owned);
    } else {
      parts[owner].room = is_received_in_place(owner) ? Bytes(runs[owner][0].output, bytes)
                                                      : exchange.scratch(bytes);
    }
  }
  co_await spread_parts(exchange, parts);
  for (std::size_t owner = 0; owner < runs.size(); ++owner) {
    if (owner == me) continue;
    WireReader::require(parts[owner].block.size() == parts[owner].room.size());
    unpack(parts[owner].block.data(), reduction.dtype, runs[owner]);
  }
}

/// One buffer with room for every owner's part, in the order that two levels want.
struct PackedSlice {
  PackedSlice(Exchange& exchange, DType dtype, const RunsByOwner& runs)
      : element_bytes(size_of(dtype)), parts(runs.size()) {
    std::size_t count = 0;
    for (const int owner : owners_in_turn(exchange.fabric().levels)) {
      const auto index = static_cast<std::size_t>(owner);
      parts[index] = {count, count_in(runs[index])};
      count = parts[index].end();
    }
    whole = room_for(exchange, dtype, count);
  }

  [[nodiscard]] std::byte* part(std::size_t owner) const {
    return whole.output + parts[owner].offset * element_bytes;
  }

  std::size_t element_bytes;
  std::vector<Range> parts;
  DenseRun whole;
};

Task sum_in_two_levels(Exchange& exchange, Reduction reduction, RunsByOwner runs) {
  const std::size_t me = own_rank(exchange);
  const PackedSlice slice(exchange, reduction.dtype, runs);
  for (std::size_t owner = 0; owner < runs.size(); ++owner) {
    pack(runs[owner], reduction, slice.part(owner));
  }
  co_await sum_two_level(exchange, reduction, slice.whole, slice.parts);
  unpack(slice.part(me), reduction.dtype, runs[me]);
}

Task spread_in_two_levels(Exchange& exchange, Reduction reduction, RunsByOwner runs) {
  const std::size_t me = own_rank(exchange);
  const PackedSlice slice(exchange, reduction.dtype, runs);
  pack(runs[me], reduction, slice.part(me));
  co_await spread_two_level(exchange, reduction, slice.whole, slice.parts);
  for (std::size_t owner = 0; owner < runs.size(); ++owner) {
    if (owner != me) unpack(slice.part(owner), reduction.dtype, runs[owner]);
  }
}

bool takes_two_levels(const Exchange& exchange) {
  return choose_algorithm(case_of(exchange, Payload::kDenseHalf)) == Algorithm::kTwoLevel;
}

}  // namespace

Task sum_at_owners(Exchange& exchange, Reduction reduction, RunsByOwner runs) {
  const auto sum = takes_two_levels(exchange) ? sum_in_two_levels : sum_directly;
  return sum(exchange, reduction, std::move(runs));
}

Task spread_from_owners(Exchange& exchange, Reduction reduction, RunsByOwner runs) {
  const auto spread = takes_two_levels(exchange) ? spread_in_two_levels : spread_directly;
  return spread(exchange, reduction, std::move(runs));
}

}  // namespace gradwire

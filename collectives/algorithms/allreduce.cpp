#include "collectives/algorithms/allreduce.hpp"

#include <utility>

#include "collectives/algorithms/dense_reducer.hpp"
#include "collectives/algorithms/hierarchical_allreduce.hpp"
#include "collectives/algorithms/patterns.hpp"
#include "collectives/algorithms/two_level_allreduce.hpp"
#include "collectives/algorithms/within_host_allreduce.hpp"

namespace gradwire {
namespace {

// Swapping whole slices saves a hop. For two ranks it moves no more bytes, but doubles the adding;
// for more it multiplies the bytes, and pays only while they are few.
bool prefers_one_hop(const Topology& placement, std::size_t bytes) {
  constexpr std::size_t kPairBytes = std::size_t{64} << 10;
  constexpr std::size_t kCrowdBytes = std::size_t{16} << 10;
  constexpr int kMaxCrowd = 16;
  if (placement.size() <= 2) return placement.size() == 1 || bytes <= kPairBytes;
  return placement.size() <= kMaxCrowd &&
         bytes * static_cast<std::size_t>(placement.size() - 1) * placement.size() <=
             kCrowdBytes * static_cast<std::size_t>(placement.hosts());
}

Task reduce_and_spread(Exchange& exchange, Reducer& reducer) {
  const Topology& route = exchange.fabric().route;
  const int me = route.rank();
  std::vector<ConstBytes> blocks;
  co_await collect_parts(exchange, reducer, blocks);

  std::vector<SpreadPart> parts(static_cast<std::size_t>(route.size()));
  for (int owner = 0; owner < route.size(); ++owner) {
    if (!reducer.is_active(owner)) continue;
    parts[static_cast<std::size_t>(owner)] =
        owner == me ? SpreadPart{.active = true, .block = reducer.conclude(me, blocks)}
                    : SpreadPart{.active = true, .room = reducer.room_for(owner, Level::kAll)};
  }
  co_await spread_parts(exchange, parts);
  for (int owner = 0; owner < route.size(); ++owner) {
    const SpreadPart& part = parts[static_cast<std::size_t>(owner)];
    if (owner != me && part.active) reducer.accept(owner, part.block);
  }
}

Task allreduce_by_library(Exchange& exchange, Reduction reduction, DenseRun run) {
  const Bytes partial = exchange.scratch(run.count * size_of(reduction.partial_type()));
  reduce(reduction.first_step(), {&run.input, 1}, run.count, partial.data());
  exchange.start_library_allreduce(partial, reduction.partial_type(), reduction.op);
  co_await exchange.transfers();
  const std::byte* sum = partial.data();
  reduce(reduction.last_step(true), {&sum, 1}, run.count, run.output);
}

Task allreduce_by_messages(Exchange& exchange, Reduction reduction, DenseRun run, bool one_hop) {
  const int count = one_hop ? 1 : exchange.fabric().route.size();
  std::vector<DenseRun> parts;
  parts.reserve(static_cast<std::size_t>(count));
  for (int part = 0; part < count; ++part) {
    const Range range = part_of(run.count, count, part);
    const std::size_t skip = range.offset * size_of(reduction.dtype);
    parts.push_back({run.input + skip, run.output + skip, range.count, run.owned});
  }
  DenseReducer reducer(exchange, reduction, std::move(parts), /*skip_empty=*/true);
  Task task = one_hop ? swap_whole(exchange, reducer) : reduce_and_spread(exchange, reducer);
  co_await task;
}

Task allreduce_run(Exchange& exchange, const Reduction& reduction, DenseRun run, bool by_library) {
  // Open MPI 4's vector code saturates narrower integers, where every other path wraps.
  if (by_library && exchange.is_in_turn() && size_of(reduction.partial_type()) >= 4) {
    return allreduce_by_library(exchange, reduction, run);
  }
  const Fabric& fabric = exchange.fabric();
  const bool one_hop = prefers_one_hop(fabric.placement, run.count * size_of(reduction.dtype));
  if (fabric.window && exchange.is_in_turn()) {
    if (fabric.placement.hosts() == 1) return allreduce_within_host(exchange, reduction, run);
    if (!one_hop) return allreduce_hierarchical(exchange, reduction, run);
  }
  if (fabric.levels.two_level() && !(fabric.rings_in_use && exchange.is_in_turn()) && !one_hop) {
    return allreduce_two_level(exchange, reduction, run);
  }
  return allreduce_by_messages(exchange, reduction, run, one_hop);
}

Task allreduce_packed(Exchange& exchange, Reduction reduction, std::vector<DenseRun> runs,
                      bool by_library) {
  const std::size_t element_bytes = size_of(reduction.dtype);
  std::size_t count = 0;
  for (const DenseRun& run : runs) count += run.count;
  if (count == 0) co_return;

  std::byte* const packed = exchange.scratch(count * element_bytes).data();
  std::byte* place = packed;
  for (const DenseRun& run : runs) {
    if (run.input != nullptr) {
      copy_bytes({run.input, run.count * element_bytes}, place);
    } else {
      fill_identity(reduction.op, reduction.dtype, run.count, place);
    }
    place += run.count * element_bytes;
  }
  const DenseRun whole{packed, packed, count, /*owned=*/true};
  co_await allreduce_run(exchange, reduction, whole, by_library);
  place = packed;
  for (const DenseRun& run : runs) {
    if (run.output != nullptr) copy_bytes({place, run.count * element_bytes}, run.output);
    place += run.count * element_bytes;
  }
}

}  // namespace

Task allreduce_dense(Exchange& exchange, Reduction reduction, std::vector<DenseRun> runs,
                     bool by_library) {
  if (runs.size() == 1 && runs[0].count > 0 && runs[0].input != nullptr) {
    return allreduce_run(exchange, reduction, runs[0], by_library);
  }
  return allreduce_packed(exchange, reduction, std::move(runs), by_library);
}

int coded_parts(const Topology& placement, std::size_t typical_bytes) {
  // For two ranks a codec's own blocks are never larger than half a sum each way.
  return placement.size() == 2 || prefers_one_hop(placement, typical_bytes) ? 1 : placement.size();
}

Task allreduce_coded(Exchange& exchange, CodedReduction reduction, std::vector<CodedRun> runs,
                     std::size_t typical_bytes) {
  const int parts = coded_parts(exchange.fabric().placement, typical_bytes);
  CodedReducer reducer(exchange, reduction, runs, parts);
  Task task = parts == 1 ? swap_whole(exchange, reducer) : reduce_and_spread(exchange, reducer);
  co_await task;
}

}  // namespace gradwire

#include "collectives/algorithms/allreduce.hpp"

#include <utility>

#include "collectives/algorithms/dense_reducer.hpp"
#include "collectives/algorithms/hierarchical_allreduce.hpp"
#include "collectives/algorithms/packing.hpp"
#include "collectives/algorithms/patterns.hpp"
#include "collectives/algorithms/two_level_allreduce.hpp"
#include "collectives/algorithms/within_host_allreduce.hpp"

namespace gradwire {
namespace {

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

int hops_of(Algorithm algorithm, const AllreduceCase& given) {
  if (algorithm == Algorithm::kOneHop) return 1;
  return algorithm == Algorithm::kTwoLevel && given.hosts == given.ranks ? 4 : 2;
}

Task allreduce_run(Exchange& exchange, const Reduction& reduction, DenseRun run, bool by_library) {
  AllreduceCase given = case_of(exchange, Payload::kDense, run.count * size_of(reduction.dtype));
  // Open MPI 4's vector code saturates narrower integers, where every other path wraps.
  given.by_library = by_library && exchange.is_in_turn() && size_of(reduction.partial_type()) >= 4;
  const Algorithm algorithm = choose_algorithm(given);
  exchange.traffic().hops = hops_of(algorithm, given);
  if (algorithm == Algorithm::kLibrary) return allreduce_by_library(exchange, reduction, run);
  if (algorithm == Algorithm::kTwoLevel) return allreduce_two_level(exchange, reduction, run);
  // A rank with no shared memory sends the messages that the other hosts expect of it.
  if (exchange.fabric().ring) {
    if (algorithm == Algorithm::kWithinHost) return allreduce_within_host(exchange, reduction, run);
    if (algorithm == Algorithm::kHierarchical)
      return allreduce_hierarchical(exchange, reduction, run);
  }
  return allreduce_by_messages(exchange, reduction, run, algorithm == Algorithm::kOneHop);
}

Task allreduce_packed(Exchange& exchange, Reduction reduction, std::vector<DenseRun> runs,
                      bool by_library) {
  const std::size_t count = count_in(runs);
  if (count == 0) co_return;
  std::byte* const packed = exchange.scratch(count * size_of(reduction.dtype)).data();
  pack(runs, reduction, packed);
  const DenseRun whole{packed, packed, count, /*owned=*/true};
  co_await allreduce_run(exchange, reduction, whole, by_library);
  unpack(packed, reduction.dtype, runs);
}

}  // namespace

AllreduceCase case_of(const Exchange& exchange, Payload payload, std::size_t bytes) {
  const Fabric& fabric = exchange.fabric();
  return {.ranks = fabric.placement.size(),
          .hosts = fabric.placement.hosts(),
          .bytes = bytes,
          .payload = payload,
          .two_level = fabric.levels.two_level(),
          .shared_memory = fabric.rings_in_use && exchange.is_in_turn()};
}

Task allreduce_dense(Exchange& exchange, Reduction reduction, std::vector<DenseRun> runs,
                     bool by_library) {
  if (runs.size() == 1 && runs[0].count > 0 && runs[0].input != nullptr) {
    return allreduce_run(exchange, reduction, runs[0], by_library);
  }
  return allreduce_packed(exchange, reduction, std::move(runs), by_library);
}

int coded_parts(const Exchange& exchange, Payload payload, std::size_t typical_bytes) {
  const AllreduceCase given = case_of(exchange, payload, typical_bytes);
  return choose_algorithm(given) == Algorithm::kOneHop ? 1 : given.ranks;
}

Task allreduce_coded(Exchange& exchange, CodedReduction reduction, std::vector<CodedRun> runs,
                     std::size_t typical_bytes) {
  const Payload payload = reduction.rounds_sums ? Payload::kCodedAlike : Payload::kCoded;
  const int parts = coded_parts(exchange, payload, typical_bytes);
  exchange.traffic().hops = parts == 1 ? 1 : 2;
  CodedReducer reducer(exchange, reduction, runs, parts);
  Task task = parts == 1 ? swap_whole(exchange, reducer) : reduce_and_spread(exchange, reducer);
  co_await task;
}

}  // namespace gradwire

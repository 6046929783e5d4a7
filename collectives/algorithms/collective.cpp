#include "collectives/algorithms/collective.hpp"

#include <utility>

#include "collectives/algorithms/allreduce.hpp"
#include "collectives/algorithms/dense_reducer.hpp"
#include "collectives/algorithms/patterns.hpp"
#include "common/wire.hpp"

namespace gradwire {

Task run_on_host(Exchange& exchange, Collective collective) {
  auto& [kind, reduction, root, by_library, inputs, outputs, outgrows_cache] = collective;
  if (kind == Collective::kBroadcast) {
    return broadcast(exchange, root, std::move(inputs), std::move(outputs));
  }
  if (kind == Collective::kAllgather) return allgather(exchange, inputs[0], std::move(outputs));
  if (kind == Collective::kAlltoall) {
    return alltoall(exchange, std::move(inputs), std::move(outputs));
  }

  std::vector<DenseRun> runs;
  runs.reserve(inputs.size());
  for (const Region& input : inputs) {
    runs.push_back({input.data, nullptr, input.bytes / size_of(reduction.dtype), input.owned});
  }
  if (kind == Collective::kReduceScatter) {
    runs[static_cast<std::size_t>(exchange.fabric().route.rank())].output = outputs[0].data;
    return reduce_scatter(exchange, reduction, std::move(runs));
  }
  for (std::size_t i = 0; i < runs.size(); ++i) {
    runs[i].output = outputs[i].data;
    runs[i].owned &= outputs[i].owned;
    runs[i].outgrows_cache = outgrows_cache;
  }
  return allreduce_dense(exchange, reduction, std::move(runs), by_library);
}

void finish_from_inputs(Fabric& fabric, const Collective& collective,
                        std::vector<ConstBytes> inputs) {
  const std::vector<Region>& outputs = collective.outputs;
  if (collective.kind == Collective::kAllreduce) {
    const std::size_t count = outputs[0].bytes / size_of(collective.reduction.dtype);
    Exchange scratch(fabric, 0);
    DenseReducer reducer(scratch, collective.reduction, {{nullptr, outputs[0].data, count}}, false);
    return add_whole(fabric.route, reducer, std::move(inputs));
  }
  const auto first =
      static_cast<std::size_t>(collective.kind == Collective::kBroadcast ? collective.root : 0);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    WireReader::require(inputs[first + i].size() == outputs[i].bytes);
    copy_bytes(inputs[first + i], outputs[i].data);
  }
}

}  // namespace gradwire

// Runs the slices of tensors on the host.
#include <algorithm>
#include <cstring>
#include <utility>

#include "collectives/algorithms/allreduce.hpp"
#include "collectives/algorithms/halves.hpp"
#include "runtime/lane/runner.hpp"

namespace gradwire {
namespace {

/// Where the sums of `elements`, which this rank owns, lie between the halves.
Region own_sums(const RunningOperation& running, std::size_t shard, Range elements) {
  const Plan& plan = *running.plan;
  Region sums = plan.region(running.tensors.output, elements);
  if (running.submitted() != nullptr) return sums;
  const std::size_t skipped = elements.offset - plan.shards.elements(shard).offset;
  sums.data = running.own_sums.get() + skipped * size_of(plan.collective.reduction.dtype);
  return sums;
}

RunsByOwner runs_by_owner(const Topology& placement, const RunningSlice& slice) {
  RunsByOwner runs(static_cast<std::size_t>(placement.size()));
  for (const auto& [running, units] : slice.segments) {
    const Plan& plan = *running->plan;
    for (std::size_t shard = 0; shard < plan.shards.size(); ++shard) {
      const Range elements = plan.shards.elements(shard, units);
      if (elements.count == 0) continue;
      const int owner = plan.shards.owner(shard);
      const Region output = owner == placement.rank()
                                ? own_sums(*running, shard, elements)
                                : plan.region(running->tensors.output, elements);
      const Region input =
          slice.stage == Stage::kSums ? plan.region(running->tensors.input, elements) : output;
      runs[static_cast<std::size_t>(owner)].push_back(
          {input.data, output.data, elements.count, input.owned});
    }
  }
  return runs;
}

// It waits only for slices that were issued before it, so it cannot keep them from their places.
Task return_results(Exchange& exchange, RunningSlice slice) {
  co_await exchange.until([&] {
    return std::ranges::all_of(slice.segments, [](const RunningSegment& segment) {
      return segment.running->squares->is_final;
    });
  });
  Task spreading = spread_from_owners(exchange, slice.plan().collective.reduction,
                                      runs_by_owner(exchange.fabric().placement, slice));
  co_await spreading;
}

Task take_norm(Exchange& exchange, const RunningOperation& norm) {
  double sum = 0;
  co_await add_host_squares(exchange, norm.members, sum);
  if (norm.submitted() != nullptr) std::memcpy(norm.tensors.output.data, &sum, sizeof sum);
}

class HostRunner final : public Runner {
 public:
  explicit HostRunner(int rank) : rank_(rank) {}

  Task run(Exchange& exchange, const RunningSlice& slice) override {
    const Plan& plan = slice.plan();
    if (plan.codec) return run_coded(exchange, slice);
    if (slice.stage == Stage::kNorm) return take_norm(exchange, slice.first());
    if (slice.stage == Stage::kResults) return return_results(exchange, slice);
    if (!plan.in_halves) return run_on_host(exchange, slice.collective());
    return sum_at_owners(exchange, plan.collective.reduction,
                         runs_by_owner(exchange.fabric().placement, slice));
  }

  void on_done(const RunningSegment& segment, Stage stage) override {
    RunningOperation& running = *segment.running;
    if (running.squaring && stage == Stage::kSums) running.squaring->add(segment.units);
  }

 private:
  Task run_coded(Exchange& exchange, const RunningSlice& slice) {
    for (const auto& [running, units] : slice.segments) {
      if (running->encoder || running->submitted() == nullptr || units.count == 0) continue;
      running->encoder = running->plan->codec->start(running->start_gradient());
    }
    return allreduce_coded(exchange, slice.coded_reduction(), slice.coded_runs(), slice.bytes);
  }

  // In halves a rank squares its own shard, and otherwise the whole result.
  void prepare(RunningOperation& running) override {
    if (!running.squares || running.squares->is_final) return;
    const Plan& plan = *running.plan;
    std::vector<ConstBytes> squared;
    for (std::size_t shard = 0; shard < plan.shards.size(); ++shard) {
      if (plan.in_halves && plan.shards.owner(shard) != rank_) continue;
      const Range elements = plan.shards.elements(shard);
      if (running.submitted() == nullptr) {
        running.own_sums = allocate_bytes(plan.region({}, elements).bytes);
      }
      const Region sums = own_sums(running, shard, elements);
      squared.emplace_back(sums.data, sums.bytes);
    }
    running.squaring = std::make_unique<SquaresInOrder>(
        *running.squares, plan.shards, plan.collective.reduction.dtype, std::move(squared));
  }

  TensorView allocate_output(const RunningOperation& running) override {
    return allocate(running.tensors.input.dtype, running.plan->output_shape);
  }

  void restride(const TensorView& dense, const TensorView& strided) override {
    copy(dense, strided);
  }

  int rank_;
};

}  // namespace

std::unique_ptr<Runner> make_host_runner(int rank) { return std::make_unique<HostRunner>(rank); }

}  // namespace gradwire

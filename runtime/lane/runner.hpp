// An agreed operation while its slices run, and what runs them: one Runner for tensors on the host,
// and one for those on a GPU.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <vector>

#include "collectives/algorithms/coded_reducer.hpp"
#include "runtime/lane/norm.hpp"
#include "runtime/lane/plan.hpp"

namespace gradwire {

namespace gpu {
class Link;
class Port;
}  // namespace gpu

class Runner;

struct RunningOperation {
  struct OnDevice;

  /// Null on a rank that has joined.
  [[nodiscard]] Operation* submitted() const { return agreed.operation.get(); }
  /// Once, at the first slice and no sooner: a refused operation must leave its residual alone.
  [[nodiscard]] Gradient start_gradient();

  AgreedOperation agreed;
  std::unique_ptr<const Plan> plan{};
  Runner* runner = nullptr;
  Tensors tensors{};
  /// Of all its stages. A stage of no units still has a segment, and counts as one.
  std::size_t units_left = 0;
  /// It fails on this rank alone, and only at its end.
  std::exception_ptr error{};

  /// From its first slice on, where what is left of a rounded sum goes.
  float* residual_of_sums = nullptr;

  /// Set for an allreduce in a norm.
  std::shared_ptr<Squares> squares{};
  /// Of a norm.
  std::vector<std::shared_ptr<const Squares>> members{};

  // The runners' own.
  std::unique_ptr<Encoder> encoder{};
  std::unique_ptr<SquaresInOrder> squaring{};
  /// Between the halves a rank that has joined keeps its shard's sums here.
  Memory own_sums{};
  std::shared_ptr<OnDevice> on_device{};
};

struct RunningSegment {
  RunningOperation* running;
  Range units;
};

/// Its segments are of operations that may be fused, so any one's plan says how it travels.
struct RunningSlice {
  [[nodiscard]] const RunningOperation& first() const { return *segments.front().running; }
  [[nodiscard]] const Plan& plan() const { return *first().plan; }

  /// If it has no codec, and does not go in halves.
  [[nodiscard]] Collective collective() const;
  [[nodiscard]] CodedReduction coded_reduction() const;
  /// A run for each shard of each segment, with its operation's encoder.
  [[nodiscard]] std::vector<CodedRun> coded_runs() const;

  std::vector<RunningSegment> segments;
  std::size_t bytes = 0;
  Stage stage = Stage::kNone;
};

class Runner {
 public:
  virtual ~Runner() = default;

  /// Takes over the caller's tensors, and finds room for the result.
  void open(RunningOperation& running);
  /// The task that carries a slice.
  virtual Task run(Exchange& exchange, const RunningSlice& slice) = 0;
  /// That task has ended.
  virtual void on_done(const RunningSegment& /*segment*/, Stage /*stage*/) {}
  /// All have: fills in the result of the operation that this rank submitted.
  void deliver(RunningOperation& running);

 private:
  /// Called on a rank that has joined too.
  virtual void prepare(RunningOperation& running) = 0;
  virtual TensorView allocate_output(const RunningOperation& running) = 0;
  /// The caller's output is strided, and the dense one is complete.
  virtual void restride(const TensorView& /*dense*/, const TensorView& /*strided*/) {}
};

std::unique_ptr<Runner> make_host_runner(int rank);

/// `host` carries the slices of a rank that has joined with no GPU. `on_queued` hears that all of
/// an operation's work is on the streams.
std::unique_ptr<Runner> make_device_runner(gpu::Port& gpu, gpu::Link& link, Runner& host,
                                           std::function<void(Operation&)> on_queued);

}  // namespace gradwire

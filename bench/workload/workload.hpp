// One collective on one pair of buffers: how gradwire does it, how plain MPI does it, and whether
// the result is right.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "bench/device/gpu.hpp"
#include "bench/harness/job.hpp"
#include "bench/workload/pattern.hpp"
#include "gradwire/group.hpp"
#include "gradwire/store.hpp"

namespace gradwire::bench {

enum class Collective : std::uint8_t {
  kAllreduce,
  kBroadcast,
  kAllgather,
  kReduceScatter,
  kAlltoall,
  kSend,  // from the root to the next rank
};

constexpr bool reduces(Collective collective) {
  return collective == Collective::kAllreduce || collective == Collective::kReduceScatter;
}

constexpr bool has_root(Collective collective) {
  return collective == Collective::kBroadcast || collective == Collective::kSend;
}

/// The pieces of Task::count elements that the larger buffer holds.
constexpr int pieces(Collective collective, int ranks) {
  return collective == Collective::kAllreduce || has_root(collective) ? 1 : ranks;
}

struct Task {
  Collective collective = Collective::kAllreduce;
  std::string name{};
  std::size_t count = 0;
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  int priority = 0;
  int root = 0;
  /// For allreduce. A broadcast is always in place, like MPI_Bcast; the others never are.
  bool in_place = false;
  /// For allreduce. With a codec, the input is normally distributed.
  Compression compression{};
  bool in_norm = false;
};

class Workload {
 public:
  /// With a `gpu`, gradwire works on copies of the buffers there.
  Workload(const Job& job, Task task, Gpu* gpu = nullptr);

  /// Restores the input, and spoils the output so that a stale result cannot pass a check.
  void reset();

  /// For an allreduce only.
  Handle start(Group& group);
  /// The same as a pushpull, on a store with no optimizer.
  void add_key(KVStore& store) const { store.init(task_.name, input_); }
  Handle start(KVStore& store);
  /// The blocking call, as plain MPI's is.
  void run(Group& group);

  /// Plain MPI's dense call on the same buffers. Empty where it has none: for reductions of half
  /// types, and for counts beyond an int. It stands in for an average with a bare sum.
  [[nodiscard]] std::function<void()> plain_mpi() const;

  /// Bare NCCL's allreduce on the GPU's buffers. Empty for other collectives, and for types that
  /// gradwire widens first.
  [[nodiscard]] std::function<void()> bare_nccl() const;

  /// Collective. The wrong values, on all ranks, from the one operation since reset(). With a
  /// residual it expects every earlier operation to have had the same input and group.
  [[nodiscard]] std::size_t count_wrong() const;

  /// The memory that the buffers take.
  [[nodiscard]] std::size_t buffer_bytes() const;

 private:
  ReduceOptions next_options();
  [[nodiscard]] int receiver() const { return (task_.root + 1) % job_->size(); }
  [[nodiscard]] std::size_t count_wrong_exact() const;
  [[nodiscard]] std::size_t count_wrong_compressed() const;

  const Job* job_;
  Task task_;
  PatternKey key_;
  TensorView input_;
  TensorView output_;
  Gpu* gpu_;
  /// What gradwire gets: the two above, or their copies on the GPU.
  TensorView given_input_;
  TensorView given_output_;
  /// With a codec, the input as it was before any operation in place.
  TensorView gradient_;
  int operations_ = 0;
};

}  // namespace gradwire::bench

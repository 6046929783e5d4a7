// The benchmark's own use of a GPU, as a training program would have it: memory, copies, and a bare
// NCCL communicator to compare with.
#pragma once

#include <memory>

#include "bench/harness/flags.hpp"
#include "bench/harness/job.hpp"
#include "collectives/device/context.hpp"
#include "gradwire/runtime.hpp"

namespace gradwire::bench {

/// Adds --device.
void declare_device(Flags& flags, bool& on_gpu);

class Gpu {
 public:
  [[nodiscard]] static bool exists();

  /// The ranks of a host take its GPUs in turn. Throws InvalidArgument if there is none.
  explicit Gpu(const Job& job);

  [[nodiscard]] gpu::Context& context() const { return *context_; }
  [[nodiscard]] TensorView allocate(DType dtype, std::size_t count) const;
  /// Between dense tensors anywhere, to the end.
  void copy(const TensorView& from, const TensorView& to) const;
  /// Spins until the queue is empty, since a nap would be timed too.
  void finish(gpu::Queue queue) const;

  /// Collective. Sends a first tensor, and returns whether the runtime chose NCCL for it.
  bool introduce_to(Runtime& runtime) const;
  /// Collective, to the end.
  void bare_allreduce(const TensorView& input, const TensorView& output, ReduceOp op);

 private:
  const Job& job_;
  std::shared_ptr<gpu::Context> context_;
  std::shared_ptr<gpu::NcclCommunicator> bare_;
};

}  // namespace gradwire::bench

// An operation that the ranks have agreed on, as this rank carries it out: its queued for the
// scheduler, its buffers, and the task for each of its slices.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "collectives/algorithms/coded_reducer.hpp"
#include "collectives/algorithms/collective.hpp"
#include "collectives/device/port.hpp"
#include "compression/codec.hpp"
#include "runtime/negotiation/negotiator.hpp"
#include "scheduler/slice_queue.hpp"

namespace gradwire {

namespace gpu {
class Link;
struct Source;
}  // namespace gpu

class Work;

struct WorkPiece {
  Work* work;
  std::size_t offset;
  std::size_t units;
};

/// The same on every rank of a group.
struct WorkRules {
  /// What the shared ring can hold of one slice.
  std::size_t max_dense_slice_bytes = SIZE_MAX;
  /// In place of the pacer's, for a dense allreduce that streams through the shared ring.
  std::optional<SliceLimits> dense_limits{};
  bool allreduce_by_library = false;
};

/// What the works of a group share.
struct WorkPlace {
  std::size_t rank;
  std::size_t size;
  gpu::Port& gpu;
  gpu::Link& link;
  /// Hears that all of an operation's work is queued on the GPU.
  std::function<void(Operation&)> on_queued{};
  WorkRules rules{};
};

class Work {
 public:
  /// `place` outlives the work. `nccl_limits` are set once every rank knows that NCCL is in use.
  Work(AgreedOperation agreed, WorkPlace& place, std::optional<SliceLimits> nccl_limits);

  /// The same on every rank.
  [[nodiscard]] QueuedOperation queued(OperationId id) const;

  /// The task that carries one slice. Its segments are of works that may be fused.
  static Task task(Exchange& exchange, std::span<const WorkPiece> segments,
                   std::size_t slice_bytes);

  /// Counts a segment as done, and returns whether it was the last.
  bool complete(std::size_t units) { return (units_done_ += units) == units_; }
  /// Fills in the operation's result, and returns its error if it has one.
  std::exception_ptr deliver();

  [[nodiscard]] bool is_on_device() const { return descriptor_.device != DeviceKind::kHost; }
  /// Whether its slices have NCCL's size, and so count against NCCL's window.
  [[nodiscard]] bool is_cut_for_nccl() const { return nccl_limits_.has_value(); }

  /// Null on a rank that has joined.
  [[nodiscard]] const std::shared_ptr<Operation>& operation() const { return agreement_.operation; }

 private:
  /// Each rank's share of a tensor, in elements.
  struct Shares {
    std::vector<std::size_t> starts{0};
    void add(std::size_t count) { starts.push_back(starts.back() + count); }
    [[nodiscard]] std::size_t count(std::size_t rank) const {
      return starts[rank + 1] - starts[rank];
    }
  };

  Shape lay_out_shares();
  void choose_output(Shape shape);
  [[nodiscard]] Reduction reduction() const;
  [[nodiscard]] Region region(const TensorView& tensor, std::size_t offset,
                              std::size_t count) const;
  [[nodiscard]] std::vector<Region> regions(const TensorView& tensor, const Shares& shares,
                                            const WorkPiece& segment) const;
  [[nodiscard]] CodedReduction coded_reduction() const;
  Gradient gradient();
  Encoder* encoder();

  static Collective collective(std::span<const WorkPiece> segments);
  static Task host_task(Exchange& exchange, std::span<const WorkPiece> segments, std::size_t bytes);

  struct OnDevice;
  void open_on_device();
  void reach_input();
  [[nodiscard]] TensorView allocate_on_device(Shape shape) const;
  gpu::Source& source();
  void on_queued(std::size_t units);
  static Task device_task(Exchange& exchange, std::vector<WorkPiece> segments, std::size_t bytes);

  AgreedOperation agreement_;
  const Descriptor& descriptor_;
  WorkPlace& place_;
  std::size_t rank_;
  std::size_t size_;
  std::optional<SliceLimits> nccl_limits_;

  /// Elements; for collectives with shares, those of the largest share.
  std::size_t units_ = 0;
  std::size_t units_done_ = 0;
  /// Contiguous. Both have no data on a rank that has joined.
  TensorView input_;
  TensorView output_;
  std::unique_ptr<Shares> input_shares_;
  std::unique_ptr<Shares> output_shares_;
  std::unique_ptr<Codec> codec_;
  std::unique_ptr<Encoder> encoder_;
  std::shared_ptr<OnDevice> on_device_;
  std::exception_ptr error_;
};

}  // namespace gradwire

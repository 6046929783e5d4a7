// What an agreed operation moves: how the scheduler may cut it, and which bytes of its tensors each
// segment covers. There is a plan for each collective. None touches memory or knows of a GPU's
// streams; a Runner does that.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "collectives/algorithms/collective.hpp"
#include "collectives/algorithms/shards.hpp"
#include "compression/codec.hpp"
#include "runtime/negotiation/negotiator.hpp"
#include "scheduler/slice_queue.hpp"

namespace gradwire {

/// The same on every rank of a group.
struct PlanRules {
  /// What the shared ring can hold of one slice.
  std::size_t max_dense_slice_bytes = SIZE_MAX;
  /// In place of the pacer's, for a dense allreduce that streams through the shared ring.
  std::optional<SliceLimits> dense_limits{};
  bool allreduce_by_library = false;
};

/// What a plan depends on beside its operation.
struct PlanContext {
  const Topology& placement;
  const PlanRules& rules;
  /// As the ranks agreed along with the operation.
  std::size_t slice_bytes;
  /// Set once every rank knows that NCCL is in use.
  std::optional<SliceLimits> nccl_limits;
};

/// Contiguous. Both have no data on a rank that has joined.
struct Tensors {
  TensorView input;
  TensorView output;
};

class Plan {
 public:
  static std::unique_ptr<Plan> make(const AgreedOperation& agreed, const PlanContext& context);
  virtual ~Plan() = default;

  /// Adds the bytes that `units` cover to an uncompressed slice.
  virtual void add_to(Collective& slice, const Tensors& tensors, Range units) const = 0;

  /// The tensor's bytes from element to element.
  [[nodiscard]] Region region(const TensorView& tensor, Range elements) const;

  /// With no regions yet.
  Collective collective;
  /// The same on every rank. It has no id yet.
  QueuedOperation queued;
  /// Whether the results come back apart from the sums, in Stage::kResults.
  bool in_halves = false;
  /// Whether its slices have NCCL's size, and so count against NCCL's window.
  bool is_cut_for_nccl = false;
  /// An allreduce has fixed owners if it goes in halves or has a codec. In any other no rank keeps
  /// anything of its sums, so each slice is cut evenly, which packs and balances best.
  Shards shards;
  std::unique_ptr<Codec> codec;
  Shape output_shape;
  /// The rows from each rank, where ranks may differ in them.
  std::vector<std::int64_t> received_splits;

 protected:
  Plan(Collective::Kind kind, const AgreedOperation& agreed, const PlanContext& context);
};

}  // namespace gradwire

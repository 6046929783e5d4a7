#include "runtime/lane/plan.hpp"

#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>
#include <utility>

#include "common/algorithm_choice.hpp"
#include "common/caches.hpp"

namespace gradwire {
namespace {

// Bounds the scratch of a compressed slice, which must have room for the dense worst case, and
// the time that encoding it keeps the coordinator from anything more urgent.
constexpr std::size_t kMaxCodedUnitsPerRank = std::size_t{128} << 10;
constexpr std::size_t kMaxCodedUnitsByNccl = std::size_t{8} << 20;

/// Its units are the tensor's elements, in the input and in the output. With no more than that it
/// serves a broadcast, and a barrier or a norm, which move no tensor.
class ElementwisePlan : public Plan {
 public:
  ElementwisePlan(Collective::Kind kind, const AgreedOperation& agreed, const PlanContext& context)
      : Plan(kind, agreed, context) {
    const Descriptor& d = agreed.descriptor();
    output_shape = d.shape;
    if (d.kind == OpKind::kNorm) queued.stage = Stage::kNorm;
    if (d.kind == OpKind::kNorm || d.kind == OpKind::kBarrier) return;
    queued.units = element_count(d.shape);
    shards = Shards(queued.units);
    const auto field = [](auto value, int shift) {
      return static_cast<std::uint64_t>(value) << shift;
    };
    queued.fusion_key = {
        1 | field(d.device, 1) | field(is_cut_for_nccl, 2) | field(d.kind, 4) | field(d.dtype, 8) |
            field(d.op, 16) | field(d.compression.kind, 24) | field(d.root, 32),
        std::bit_cast<std::uint64_t>(d.prescale), std::bit_cast<std::uint64_t>(d.postscale),
        std::bit_cast<std::uint64_t>(d.compression.parameter)};
  }

  void add_to(Collective& slice, const Tensors& tensors, Range units) const final {
    slice.inputs.push_back(region(tensors.input, units));
    slice.outputs.push_back(region(tensors.output, units));
  }
};

class AllreducePlan final : public ElementwisePlan {
 public:
  AllreducePlan(const AgreedOperation& agreed, const PlanContext& context)
      : ElementwisePlan(Collective::kAllreduce, agreed, context) {
    const Descriptor& descriptor = agreed.descriptor();
    collective.by_library = context.rules.allreduce_by_library;
    collective.outgrows_cache = queued.units * size_of(descriptor.dtype) >= beyond_cache_bytes();
    if (descriptor.in_norm) queued.stage = Stage::kSums;
    if (descriptor.compression.enabled()) {
      plan_coded(agreed, context.placement.size());
    } else if (descriptor.device != DeviceKind::kHost) {
      return;
    } else if (descriptor.in_norm && context.placement.hosts() > 1 && !collective.by_library) {
      plan_halves(agreed, context);
    } else {
      queued.max_units = context.rules.max_dense_slice_bytes / size_of(descriptor.dtype);
      queued.limits = context.rules.dense_limits;
    }
  }

 private:
  void fix_owners(const AgreedOperation& agreed, int ranks) {
    shards = Shards(queued.units, ranks, agreed.name);
    queued.units = shards.units();
    queued.grain = shards.grain();
  }

  void plan_coded(const AgreedOperation& agreed, int ranks) {
    codec = make_codec(agreed.descriptor().compression);
    queued.unit_bits = static_cast<std::uint64_t>(std::max(1.0, std::ceil(codec->typical_bits())));
    queued.max_units = is_cut_for_nccl
                           ? kMaxCodedUnitsByNccl
                           : kMaxCodedUnitsPerRank * static_cast<std::size_t>(std::min(ranks, 64));
    // Where even the largest slice is swapped whole, every rank adds all of it.
    const AllreduceCase largest{.ranks = ranks, .payload = Payload::kCodedAlike};
    fix_owners(agreed, choose_algorithm(largest) == Algorithm::kOneHop ? 1 : ranks);
  }

  void plan_halves(const AgreedOperation& agreed, const PlanContext& context) {
    const Topology& placement = context.placement;
    in_halves = true;
    fix_owners(agreed, placement.size());
    // The pacer may have sized a pair's slices as one message. A half sends only half its elements.
    const AllreduceCase whole{placement.size(), placement.hosts(), context.slice_bytes};
    if (placement.size() == 2 && choose_algorithm(whole) == Algorithm::kOneHop) {
      queued.unit_bits /= 2;
      queued.max_units = context.slice_bytes * 8 / queued.unit_bits;
    }
  }
};

/// A tensor has a share for each rank. A unit is one element of every share, as far as that share
/// reaches, so each slice loads all links.
class PerRankPlan : public Plan {
 protected:
  /// Where each share begins, and where the last ends.
  using Starts = std::vector<std::size_t>;

  PerRankPlan(Collective::Kind kind, const AgreedOperation& agreed, const PlanContext& context)
      : Plan(kind, agreed, context),
        rank_(static_cast<std::size_t>(context.placement.rank())),
        ranks_(static_cast<std::size_t>(context.placement.size())),
        row_elements_(element_count(agreed.descriptor().row_shape())) {
    const auto row_shape = agreed.descriptor().row_shape();
    output_shape = {0};
    output_shape.insert(output_shape.end(), row_shape.begin(), row_shape.end());
    // A slice is a message for each rank, its own included; but a pair's may be a single one.
    queued.unit_bits *= ranks_ > 2 ? ranks_ : 1;
  }

  [[nodiscard]] std::size_t rank() const { return rank_; }
  [[nodiscard]] std::size_t ranks() const { return ranks_; }
  [[nodiscard]] std::size_t elements_in(std::int64_t rows) const {
    return static_cast<std::size_t>(rows) * row_elements_;
  }

  [[nodiscard]] Starts lay_out(const std::vector<std::int64_t>& rows_by_rank) const {
    Starts starts{0};
    for (const std::int64_t rows : rows_by_rank)
      starts.push_back(starts.back() + elements_in(rows));
    return starts;
  }

  /// The output is what the ranks send, one after another: rows_from(the sender's descriptor).
  template <class RowsFrom>
  Starts concatenate(const AgreedOperation& agreed, RowsFrom rows_from) {
    received_splits.resize(ranks_);
    for (const auto& [descriptor, senders] : *agreed.versions) {
      for (const int sender : (senders - agreed.absent).ranks()) {
        const std::int64_t rows = rows_from(descriptor);
        received_splits[static_cast<std::size_t>(sender)] = rows;
        output_shape[0] += rows;
      }
    }
    return lay_out(received_splits);
  }

  [[nodiscard]] std::vector<Region> shares(const TensorView& tensor, const Starts& starts,
                                           Range units) const {
    std::vector<Region> all;
    all.reserve(ranks_);
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      const std::size_t begin = std::min(starts[rank] + units.offset, starts[rank + 1]);
      const std::size_t end = std::min(starts[rank] + units.end(), starts[rank + 1]);
      all.push_back(region(tensor, {begin, end - begin}));
    }
    return all;
  }

  /// The same units of a tensor that is this rank's share alone.
  [[nodiscard]] Region own_share(const TensorView& tensor, const std::vector<Region>& all,
                                 Range units) const {
    const std::size_t count = all[rank_].bytes / size_of(collective.reduction.dtype);
    return region(tensor, {count > 0 ? units.offset : 0, count});
  }

 private:
  std::size_t rank_;
  std::size_t ranks_;
  std::size_t row_elements_;
};

class ReduceScatterPlan final : public PerRankPlan {
 public:
  ReduceScatterPlan(const AgreedOperation& agreed, const PlanContext& context)
      : PerRankPlan(Collective::kReduceScatter, agreed, context) {
    const auto owners = static_cast<std::int64_t>(ranks());
    std::vector<std::int64_t> rows;
    rows.reserve(ranks());
    for (std::int64_t owner = 0; owner < owners; ++owner) {
      rows.push_back((agreed.descriptor().rows() + owners - 1 - owner) / owners);
    }
    inputs_ = lay_out(rows);
    output_shape[0] = rows[rank()];
    queued.units = elements_in(rows[0]);
  }

  void add_to(Collective& slice, const Tensors& tensors, Range units) const override {
    slice.inputs = shares(tensors.input, inputs_, units);
    slice.outputs = {own_share(tensors.output, slice.inputs, units)};
  }

 private:
  Starts inputs_;
};

class AllgatherPlan final : public PerRankPlan {
 public:
  AllgatherPlan(const AgreedOperation& agreed, const PlanContext& context)
      : PerRankPlan(Collective::kAllgather, agreed, context),
        outputs_(concatenate(agreed, [](const Descriptor& sender) { return sender.rows(); })) {
    queued.units = elements_in(std::ranges::max(received_splits));
  }

  void add_to(Collective& slice, const Tensors& tensors, Range units) const override {
    slice.outputs = shares(tensors.output, outputs_, units);
    slice.inputs = {own_share(tensors.input, slice.outputs, units)};
  }

 private:
  Starts outputs_;
};

/// It does not run once a rank has joined.
class AlltoallPlan final : public PerRankPlan {
 public:
  AlltoallPlan(const AgreedOperation& agreed, const PlanContext& context)
      : PerRankPlan(Collective::kAlltoall, agreed, context),
        inputs_(lay_out(agreed.operation->descriptor.splits)) {
    outputs_ = concatenate(agreed, [this](const Descriptor& sender) {
      queued.units =
          std::max<std::uint64_t>(queued.units, elements_in(std::ranges::max(sender.splits)));
      return sender.splits[rank()];
    });
  }

  void add_to(Collective& slice, const Tensors& tensors, Range units) const override {
    slice.inputs = shares(tensors.input, inputs_, units);
    slice.outputs = shares(tensors.output, outputs_, units);
  }

 private:
  Starts inputs_;
  Starts outputs_;
};

}  // namespace

Plan::Plan(Collective::Kind kind, const AgreedOperation& agreed, const PlanContext& context) {
  const Descriptor& d = agreed.descriptor();
  const std::int64_t divisor = d.op == ReduceOp::kAverage ? context.placement.size() : 1;
  collective = {kind, {d.dtype, d.op, d.prescale, d.postscale, divisor}, d.root};
  queued = {.priority = INT_MIN, .unit_bits = 8 * size_of(d.dtype)};
  for (const Version& version : *agreed.versions) {
    if (agreed.absent.empty() || !(version.ranks - agreed.absent).empty()) {
      queued.priority = std::max(queued.priority, version.descriptor.priority);
    }
  }
  if (d.device != DeviceKind::kHost) queued.limits = context.nccl_limits;
  is_cut_for_nccl = queued.limits.has_value();
}

std::unique_ptr<Plan> Plan::make(const AgreedOperation& agreed, const PlanContext& context) {
  switch (agreed.descriptor().kind) {
    case OpKind::kAllreduce:
      return std::make_unique<AllreducePlan>(agreed, context);
    case OpKind::kBroadcast:
      return std::make_unique<ElementwisePlan>(Collective::kBroadcast, agreed, context);
    case OpKind::kReduceScatter:
      return std::make_unique<ReduceScatterPlan>(agreed, context);
    case OpKind::kAllgather:
      return std::make_unique<AllgatherPlan>(agreed, context);
    case OpKind::kAlltoall:
      return std::make_unique<AlltoallPlan>(agreed, context);
    default:  // a barrier is an allreduce of nothing: agreeing on it was the point
      return std::make_unique<ElementwisePlan>(Collective::kAllreduce, agreed, context);
  }
}

Region Plan::region(const TensorView& tensor, Range elements) const {
  const std::size_t element_bytes = size_of(collective.reduction.dtype);
  auto* const data = static_cast<std::byte*>(tensor.data);
  return {data == nullptr ? nullptr : data + elements.offset * element_bytes,
          elements.count * element_bytes, tensor.owner != nullptr};
}

}  // namespace gradwire

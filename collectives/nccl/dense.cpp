// An uncompressed slice is a pack, one group of NCCL calls, and an unpack. A single tensor that
// needs no prescale or widening goes without the pack, and is finished where it lands.
//
// An average is a sum that is divided afterwards. ncclAvg multiplies each input by 1/N first, which
// rounds differently.
#include <algorithm>
#include <utility>

#include "collectives/device/launcher.hpp"
#include "collectives/nccl/slices.hpp"

namespace gradwire::gpu {
namespace {

struct Plan {
  std::vector<Convert> packs{};
  std::vector<NcclCall> calls{};
  std::vector<Convert> unpacks{};
};

/// A reduction in the types and operators that NCCL has.
class WireReduction {
 public:
  explicit WireReduction(const Reduction& reduction)
      : reduction_(reduction), type_(reduction.partial_type()), op_(reduction.op) {
    if (op_ == ReduceOp::kAverage) op_ = ReduceOp::kSum;
    if (type_ == DType::kInt16) type_ = DType::kInt32;
    if (type_ != DType::kBool) return;
    type_ = DType::kUInt8;
    op_ = op_ == ReduceOp::kSum || op_ == ReduceOp::kMax ? ReduceOp::kMax : ReduceOp::kMin;
  }

  [[nodiscard]] bool needs_pack() const {
    return type_ != reduction_.dtype || reduction_.prescale != 1;
  }
  [[nodiscard]] bool needs_finish() const {
    return reduction_.divisor != 1 || reduction_.postscale != 1;
  }
  [[nodiscard]] std::size_t count_in(const Region& region) const {
    return region.bytes / size_of(reduction_.dtype);
  }
  [[nodiscard]] std::size_t bytes_of(std::size_t count) const { return count * size_of(type_); }

  [[nodiscard]] NcclCall call(NcclCall::Kind kind, const std::byte* from, std::byte* to,
                              std::size_t count) const {
    return {kind, from, to, count, type_, op_};
  }

  [[nodiscard]] Convert pack(const Region& input, std::byte* to) const {
    Convert kernel{input.data, to, count_in(input),    reduction_.dtype,
                   type_,      1,  reduction_.prescale};
    fill_identity(op_, type_, 1, reinterpret_cast<std::byte*>(&kernel.filler));
    return kernel;
  }

  [[nodiscard]] Convert unpack(const std::byte* from, const Region& output) const {
    const DType from_type = reduction_.dtype == DType::kBool ? DType::kBool : type_;
    return {from,
            output.data,
            output.data == nullptr ? 0 : count_in(output),
            from_type,
            reduction_.dtype,
            static_cast<std::int32_t>(reduction_.divisor),
            reduction_.postscale};
  }

 private:
  Reduction reduction_;
  DType type_;
  ReduceOp op_;
};

Convert copy_unless_null(const std::byte* from, std::byte* to, std::size_t bytes) {
  return copy_of(from, to, from == nullptr || to == nullptr ? 0 : bytes);
}

std::size_t total_bytes(const std::vector<Region>& regions) {
  std::size_t bytes = 0;
  for (const Region& region : regions) bytes += region.bytes;
  return bytes;
}

std::size_t largest_bytes(const std::vector<Region>& regions) {
  return std::ranges::max(regions, {}, &Region::bytes).bytes;
}

Plan plan_allreduce(DeviceSlice& device_slice, const Collective& collective) {
  const WireReduction wire(collective.reduction);
  const std::vector<Region>& inputs = collective.inputs;
  const std::size_t count = wire.count_in({nullptr, total_bytes(inputs)});
  if (inputs.size() == 1 && inputs[0].data != nullptr && !wire.needs_pack()) {
    const Region& output = collective.outputs[0];
    Plan plan{.calls = {wire.call(NcclCall::kAllreduce, inputs[0].data, output.data, count)}};
    if (wire.needs_finish()) plan.unpacks = {wire.unpack(output.data, output)};
    return plan;
  }
  std::byte* place = device_slice.scratch(Space::kDevice, wire.bytes_of(count));
  Plan plan{.calls = {wire.call(NcclCall::kAllreduce, place, place, count)}};
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    plan.packs.push_back(wire.pack(inputs[i], place));
    plan.unpacks.push_back(wire.unpack(place, collective.outputs[i]));
    place += wire.bytes_of(wire.count_in(inputs[i]));
  }
  return plan;
}

Plan plan_broadcast(DeviceSlice& device_slice, const Collective& collective, bool is_root) {
  const std::vector<Region>& inputs = collective.inputs;
  NcclCall call{.kind = NcclCall::kBroadcast,
                .from = inputs[0].data,
                .to = collective.outputs[0].data,
                .count = total_bytes(inputs),
                .peer = collective.root};
  if (inputs.size() == 1 && call.from != nullptr) return {.calls = {call}};
  std::byte* place = device_slice.scratch(Space::kDevice, call.count);
  call.from = call.to = place;
  Plan plan{.calls = {call}};
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (is_root) plan.packs.push_back(copy_unless_null(inputs[i].data, place, inputs[i].bytes));
    plan.unpacks.push_back(copy_unless_null(place, collective.outputs[i].data, inputs[i].bytes));
    place += inputs[i].bytes;
  }
  return plan;
}

// NCCL wants equal shares side by side, which the pieces of a slice are not. What pads a share is
// never read.

Plan plan_allgather(DeviceSlice& device_slice, const Collective& collective, std::size_t me) {
  const std::size_t share = round_up(largest_bytes(collective.outputs), sizeof(FloatQuad));
  std::byte* const all = device_slice.scratch(Space::kDevice, share * collective.outputs.size());
  const Region& input = collective.inputs[0];
  Plan plan{.packs = {copy_unless_null(input.data, all + me * share, input.bytes)},
            .calls = {{NcclCall::kAllgather, all + me * share, all, share}}};
  for (const Region& output : collective.outputs) {
    plan.unpacks.push_back(
        copy_unless_null(all + plan.unpacks.size() * share, output.data, output.bytes));
  }
  return plan;
}

Plan plan_reduce_scatter(DeviceSlice& device_slice, const Collective& collective, std::size_t me) {
  const WireReduction wire(collective.reduction);
  const std::size_t count =
      round_up(wire.count_in({nullptr, largest_bytes(collective.inputs)}), kQuad);
  const std::size_t share = wire.bytes_of(count);
  std::byte* const all = device_slice.scratch(Space::kDevice, share * collective.inputs.size());
  Plan plan{.calls = {wire.call(NcclCall::kReduceScatter, all, all + me * share, count)},
            .unpacks = {wire.unpack(all + me * share, collective.outputs[0])}};
  for (const Region& input : collective.inputs) {
    plan.packs.push_back(wire.pack(input, all + plan.packs.size() * share));
  }
  return plan;
}

Plan plan_alltoall(const Collective& collective, std::size_t me) {
  Plan plan;
  for (std::size_t rank = 0; rank < collective.inputs.size(); ++rank) {
    const Region& input = collective.inputs[rank];
    const Region& output = collective.outputs[rank];
    const auto peer = static_cast<int>(rank);
    if (rank == me) {
      plan.unpacks.push_back(copy_unless_null(input.data, output.data, input.bytes));
      continue;
    }
    plan.calls.push_back(
        {.kind = NcclCall::kSend, .from = input.data, .count = input.bytes, .peer = peer});
    plan.calls.push_back(
        {.kind = NcclCall::kReceive, .to = output.data, .count = output.bytes, .peer = peer});
  }
  return plan;
}

Plan plan_for(DeviceSlice& device_slice, const Collective& collective) {
  const int rank = device_slice.exchange().fabric().placement.rank();
  const auto me = static_cast<std::size_t>(rank);
  switch (collective.kind) {
    case Collective::kBroadcast:
      return plan_broadcast(device_slice, collective, rank == collective.root);
    case Collective::kAllgather:
      return plan_allgather(device_slice, collective, me);
    case Collective::kReduceScatter:
      return plan_reduce_scatter(device_slice, collective, me);
    case Collective::kAlltoall:
      return plan_alltoall(collective, me);
    default:
      return plan_allreduce(device_slice, collective);
  }
}

}  // namespace

Task run_by_nccl(DeviceSlice& device_slice, Collective collective) {
  Context& context = device_slice.context();
  Link& link = device_slice.link();
  Plan plan = plan_for(device_slice, collective);
  launch_all(context, Queue::kIn, plan.packs);
  const Event packed = context.mark(Queue::kIn);

  co_await link.take_turn(device_slice.exchange());
  context.backend().wait(context.stream(Queue::kWire), packed.get());
  co_await link.issue(device_slice.exchange(), std::move(plan.calls));
  context.order(Queue::kWire, Queue::kOut);
  link.end_turn();
  launch_all(context, Queue::kOut, plan.unpacks);
}

}  // namespace gradwire::gpu

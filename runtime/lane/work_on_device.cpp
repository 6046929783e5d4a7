// Work's methods for tensors on a GPU.
#include <utility>

#include "collectives/algorithms/allreduce.hpp"
#include "collectives/device/residual.hpp"
#include "collectives/device/staged.hpp"
#include "collectives/nccl/slices.hpp"
#include "runtime/lane/work.hpp"

namespace gradwire {

struct Work::OnDevice {
  /// The caller's tensor, while a dense copy of it is being made.
  TensorView original{};
  gpu::Source source{};
  std::size_t units_queued = 0;
};

void Work::open_on_device() { on_device_ = std::make_shared<OnDevice>(); }

// Before each slice. What Queue::kIn gets afterwards may read `input_`.
void Work::reach_input() {
  if (!operation()) return;
  if (operation()->readiness) operation()->readiness->hold_up(gpu::Queue::kIn);
  if (!std::exchange(operation()->needs_dense_copy, false)) return;
  gpu::Context& context = *place_.gpu.bound();
  on_device_->original = std::exchange(
      input_, context.allocate(input_.dtype, input_.shape, context.stream(gpu::Queue::kIn)));
  context.copy(gpu::Queue::kIn, on_device_->original, input_);
}

TensorView Work::allocate_on_device(Shape shape) const {
  return place_.gpu.bound()->allocate(descriptor_.dtype, std::move(shape), input_.stream);
}

// Made at the first slice and no sooner: a refused operation must leave its residual alone.
gpu::Source& Work::source() {
  gpu::Source& source = on_device_->source;
  if (operation() && source.gradient.data == nullptr && units_ > 0) source.gradient = gradient();
  return source;
}

// Queue::kOut is behind the segment's work.
void Work::on_queued(std::size_t units) {
  on_device_->units_queued += units;
  if (on_device_->units_queued < units_ || !operation() || error_) return;
  const std::shared_ptr<gpu::Context> context = place_.gpu.bound();
  const std::optional<TensorView>& strided = operation()->out;
  if (strided) context->copy(gpu::Queue::kOut, output_, *strided);
  operation()->result = strided.value_or(output_);
  operation()->hold_up = [context, event = context->mark(gpu::Queue::kOut)](void* stream) {
    context->require_running_stream(stream);
    context->backend().wait(stream, event.get());
  };
  place_.on_queued(*operation());
}

Task Work::device_task(Exchange& exchange, std::vector<WorkPiece> segments, std::size_t bytes) {
  const Work& first = *segments.front().work;
  gpu::Link& link = first.place_.link;
  exchange.give_up_turn();
  co_await link.open(exchange);
  const std::shared_ptr<gpu::Context> context = link.context();
  if (!context) {  // this rank has joined, and only relays what the others stage
    co_await host_task(exchange, segments, bytes);
    co_return;
  }

  gpu::DeviceSlice device_slice(exchange, link, *context);
  for (const WorkPiece& segment : segments) segment.work->reach_input();
  Task task;
  if (first.codec_) {
    gpu::CodedSlice slice{first.descriptor_.compression, first.coded_reduction(), bytes};
    for (const auto& [work, offset, units] : segments) {
      slice.runs.push_back(
          {nullptr, {offset, units}, work->region(work->output_, offset, units).data});
      slice.sources.push_back(&work->source());
    }
    task = link.uses_nccl() ? run_by_nccl(device_slice, std::move(slice))
                            : run_staged(device_slice, std::move(slice));
  } else {
    task = link.uses_nccl() ? run_by_nccl(device_slice, collective(segments))
                            : run_staged(device_slice, collective(segments));
  }
  co_await task;
  for (const WorkPiece& segment : segments) segment.work->on_queued(segment.units);
  co_await device_slice.catch_up(gpu::Queue::kOut);
}

}  // namespace gradwire

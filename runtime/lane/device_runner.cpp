// Runs the slices of tensors on a GPU: by NCCL, or staged through the host.
#include <cstring>
#include <utility>

#include "collectives/device/norm.hpp"
#include "collectives/device/staged.hpp"
#include "collectives/nccl/slices.hpp"
#include "runtime/lane/runner.hpp"

namespace gradwire {

struct RunningOperation::OnDevice {
  /// The caller's tensor, while a dense copy of it is being made.
  TensorView original{};
  gpu::Source source{};
  std::size_t units_queued = 0;
};

namespace {

class DeviceRunner final : public Runner {
 public:
  DeviceRunner(gpu::Port& gpu, gpu::Link& link, Runner& host,
               std::function<void(Operation&)> on_queued)
      : gpu_(gpu), link_(link), host_(host), on_queued_(std::move(on_queued)) {}

  Task run(Exchange& exchange, const RunningSlice& slice) override {
    exchange.give_up_turn();
    if (slice.stage != Stage::kNorm) return carry(exchange, slice);
    if (slice.first().submitted() == nullptr) return host_.run(exchange, slice);
    return take_norm(exchange, *slice.segments.front().running);
  }

 private:
  void prepare(RunningOperation& running) override {
    running.on_device = std::make_shared<RunningOperation::OnDevice>();
  }

  TensorView allocate_output(const RunningOperation& running) override {
    const TensorView& input = running.tensors.input;
    return gpu_.bound()->allocate(input.dtype, running.plan->output_shape, input.stream);
  }

  Task carry(Exchange& exchange, RunningSlice slice) {
    co_await link_.open(exchange);
    const std::shared_ptr<gpu::Context> context = link_.context();
    if (!context) {  // this rank has joined, and only relays what the others stage
      co_await host_.run(exchange, slice);
      co_return;
    }

    gpu::DeviceSlice device_slice(exchange, link_, *context);
    for (const RunningSegment& segment : slice.segments) reach_input(*context, *segment.running);
    Task task;
    if (slice.plan().codec) {
      task = link_.uses_nccl() ? run_by_nccl(device_slice, coded(slice))
                               : run_staged(device_slice, coded(slice));
    } else {
      task = link_.uses_nccl() ? run_by_nccl(device_slice, slice.collective())
                               : run_staged(device_slice, slice.collective());
    }
    co_await task;
    for (const auto& [running, units] : slice.segments) {
      running->on_device->units_queued += units.count;
      if (running->on_device->units_queued == running->plan->queued.units)
        hand_over(context, *running);
    }
    co_await device_slice.catch_up(gpu::Queue::kOut);
  }

  // The members' squares are on Queue::kOut already, so the host waits for no GPU unless it is the
  // one that wants the norm.
  Task take_norm(Exchange& exchange, RunningOperation& norm) {
    double host_sum = 0;
    co_await add_host_squares(exchange, norm.members, host_sum);
    std::vector<const gpu::Partials*> partials;
    for (const auto& member : norm.members) {
      if (member->on_gpu) partials.push_back(member->on_gpu.get());
    }
    const std::shared_ptr<gpu::Context> context = gpu_.bound();
    gpu::DeviceSlice device_slice(exchange, link_, *context);
    const TensorView& output = norm.tensors.output;
    const bool to_host = output.device.kind == DeviceKind::kHost;
    std::byte* const sum = to_host ? device_slice.scratch(gpu::Space::kPinned, sizeof(double))
                                   : static_cast<std::byte*>(output.data);
    if (norm.submitted()->readiness) norm.submitted()->readiness->hold_up(gpu::Queue::kOut);
    gpu::add_partials(device_slice, host_sum, partials, sum);
    if (!to_host) hand_over(context, norm);
    co_await device_slice.catch_up(gpu::Queue::kOut);
    if (to_host) std::memcpy(output.data, sum, sizeof(double));
  }

  // Before each slice. What Queue::kIn gets afterwards may read the input.
  static void reach_input(gpu::Context& context, RunningOperation& running) {
    Operation* const submitted = running.submitted();
    if (submitted == nullptr) return;
    if (submitted->readiness) submitted->readiness->hold_up(gpu::Queue::kIn);
    if (!std::exchange(submitted->needs_dense_copy, false)) return;
    TensorView& input = running.tensors.input;
    running.on_device->original = std::exchange(
        input, context.allocate(input.dtype, input.shape, context.stream(gpu::Queue::kIn)));
    context.copy(gpu::Queue::kIn, running.on_device->original, input);
  }

  static gpu::CodedSlice coded(const RunningSlice& slice) {
    gpu::CodedSlice made{slice.first().agreed.descriptor().compression, slice.coded_reduction(),
                         slice.bytes};
    for (const auto& [running, units] : slice.segments) {
      gpu::Source& source = running->on_device->source;
      if (running->submitted() != nullptr && source.gradient.data == nullptr && units.count > 0) {
        source.gradient = running->start_gradient();
      }
      made.sources.insert(made.sources.end(), running->plan->shards.size(), &source);
    }
    made.runs = slice.coded_runs();
    return made;
  }

  // Queue::kOut is behind all of the operation's work. A caller's stream may wait for that now.
  void hand_over(const std::shared_ptr<gpu::Context>& context, RunningOperation& running) const {
    Operation* const submitted = running.submitted();
    // Whatever touches a residual next does so on Queue::kIn.
    if (running.residual_of_sums != nullptr) context->order(gpu::Queue::kOut, gpu::Queue::kIn);
    if (submitted == nullptr || running.error) return;
    const TensorView& output = running.tensors.output;
    if (running.squares) {
      running.squares->on_gpu = std::make_shared<gpu::Partials>(gpu::square(*context, output));
      running.squares->is_final = true;
    }
    if (submitted->out) context->copy(gpu::Queue::kOut, output, *submitted->out);
    submitted->result = submitted->out.value_or(output);
    submitted->hold_up = context->hold_up_until(context->mark(gpu::Queue::kOut));
    on_queued_(*submitted);
  }

  gpu::Port& gpu_;
  gpu::Link& link_;
  Runner& host_;
  std::function<void(Operation&)> on_queued_;
};

}  // namespace

std::unique_ptr<Runner> make_device_runner(gpu::Port& gpu, gpu::Link& link, Runner& host,
                                           std::function<void(Operation&)> on_queued) {
  return std::make_unique<DeviceRunner>(gpu, link, host, std::move(on_queued));
}

}  // namespace gradwire

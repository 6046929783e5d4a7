#include "runtime/store/service/worker/device_leg.hpp"

#include <algorithm>
#include <utility>

#include "collectives/device/residual.hpp"
#include "runtime/store/service/worker/worker.hpp"

namespace gradwire::store {
namespace {

bool is_on_device(const TensorView& tensor) { return tensor.device.kind != DeviceKind::kHost; }

}  // namespace

void add_device_leg(Transfer& transfer, gpu::Port& port, const TensorView* like) {
  TensorView& result = transfer.completion->result;
  if (reads(transfer.verb) && like != nullptr && is_on_device(*like)) {
    result = port.bind(like->device.index)->allocate(result.dtype, result.shape, like->stream);
  }
  if (is_on_device(transfer.input)) port.bind(transfer.input.device.index);
  if (is_on_device(result)) {
    transfer.output = port.bind(result.device.index)->allocate_pinned(result.dtype, result.shape);
  }
  if (is_on_device(transfer.input) || is_on_device(result)) {
    transfer.device = std::make_shared<DeviceLeg>(port, transfer);
  }
}

TensorView fetch(const TensorView& tensor, gpu::Port& port) {
  if (!is_on_device(tensor)) return tensor;
  validate(tensor);
  return port.bind(tensor.device.index)->download(tensor);
}

TensorView place_like(const TensorView& tensor, const TensorView& like, gpu::Port& port) {
  return is_on_device(like) ? port.bind(like.device.index)->upload(tensor, like.stream) : tensor;
}

DeviceLeg::DeviceLeg(const gpu::Port& port, const Transfer& transfer)
    : port_(port),
      context_(port.bound()),
      readiness_(context_, &transfer.input, &transfer.completion->result) {}

void DeviceLeg::start_down(Transfer& transfer, std::optional<TensorView>& residual) {
  TensorView& input = transfer.input;
  const bool encodes = transfer.compression.enabled() && input.count() > 0;
  if (!input.is_contiguous()) {
    held_.push_back(std::exchange(
        input, context_->allocate(input.dtype, input.shape, context_->stream(gpu::Queue::kIn))));
    context_->copy(gpu::Queue::kIn, held_.back(), input);
  }
  if (!encodes) {
    held_.push_back(std::exchange(input, context_->allocate_pinned(input.dtype, input.shape)));
    context_->copy(gpu::Queue::kIn, held_.back(), input);
    down_ = context_->mark(gpu::Queue::kIn);
    return;
  }
  source_.gradient = {static_cast<const std::byte*>(input.data), input.dtype, input.count()};
  if (transfer.compression.keeps_residual()) {
    source_.gradient.residual = gpu::feedback_for(input, residual, residual, port_);
    held_.push_back(residual.value());
  }
  std::vector<gpu::Encoding> runs;
  for (const Fragment& fragment : transfer.plan.fragments) {
    if (fragment.count > 0) runs.push_back({&source_, {fragment.first, fragment.count}});
  }
  std::ranges::sort(runs, {}, [](const gpu::Encoding& run) { return run.range.offset; });
  blocks_.emplace(*context_, transfer.compression, std::move(runs));
}

bool DeviceLeg::bring_down(Transfer& transfer, std::optional<TensorView>& residual) {
  if (!going_down_) {
    // A pull's output may still be in use too, but that need not hold its request back.
    if (!is_on_device(transfer.input)) return true;
    if (!readiness_.has_come()) return false;
    going_down_ = true;
    start_down(transfer, residual);
  }
  if (!(blocks_ ? blocks_->advance() : context_->has_happened(down_))) return false;
  held_.clear();
  return true;
}

std::optional<ConstBytes> DeviceLeg::block(std::size_t first_element) const {
  if (!blocks_) return std::nullopt;
  const std::vector<gpu::Encoding>& runs = blocks_->runs();
  const auto found = std::ranges::partition_point(
      runs, [&](const gpu::Encoding& run) { return run.range.offset < first_element; });
  return blocks_->block(static_cast<std::size_t>(found - runs.begin()));
}

bool DeviceLeg::carry_up(const Transfer& transfer) {
  const TensorView& result = transfer.completion->result;
  if (!is_on_device(result)) return true;
  if (!up_) {
    if (!readiness_.has_come()) return false;
    context_->copy(gpu::Queue::kIn, transfer.output, result);
    up_ = context_->mark(gpu::Queue::kIn);
    transfer.completion->hold_up = context_->hold_up_until(up_);
  }
  return context_->has_happened(up_);
}

}  // namespace gradwire::store

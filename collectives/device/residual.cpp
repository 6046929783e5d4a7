#include "collectives/device/residual.hpp"

#include "collectives/device/context.hpp"

namespace gradwire::gpu {
namespace {

bool is_on_host(const TensorView& tensor) { return tensor.device.kind == DeviceKind::kHost; }

float* values_of(const std::optional<TensorView>& residual) {
  return residual ? static_cast<float*>(residual->data) : nullptr;
}

}  // namespace

Feedback feedback_for(const TensorView& gradient, std::optional<TensorView>& before,
                      std::optional<TensorView>& after, const Port& port) {
  const bool has_history = before && before->count() == gradient.count();
  const std::shared_ptr<Context> context = is_on_host(gradient) ? nullptr : port.bound();
  if (has_history && is_on_host(*before) != is_on_host(gradient)) {
    before =
        context ? context->upload(*before, context->stream(Queue::kIn)) : on_host(*before, port);
  }
  const float* const history = has_history ? values_of(before) : nullptr;
  if (!after || after->count() != gradient.count() || is_on_host(*after) != is_on_host(gradient)) {
    after = context
                ? context->allocate(DType::kFloat32, gradient.shape, context->stream(Queue::kIn))
                : allocate(DType::kFloat32, gradient.shape);
  }
  return {history, values_of(after)};
}

TensorView on_host(const TensorView& tensor, const Port& port) {
  if (tensor.device.kind == DeviceKind::kHost) return tensor;
  // Pinned memory is scarce, and the copy may be kept for long.
  TensorView pageable = allocate(tensor.dtype, tensor.shape);
  copy(port.bound()->download(tensor), pageable);
  return pageable;
}

}  // namespace gradwire::gpu

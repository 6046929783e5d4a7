#include "collectives/device/residual.hpp"

#include <cstring>

#include "collectives/device/launcher.hpp"

namespace gradwire::gpu {
namespace {

TensorView zeros_like(const TensorView& gradient, const Port& port) {
  if (gradient.device.kind == DeviceKind::kHost) {
    TensorView zeros = allocate(DType::kFloat32, gradient.shape);
    std::memset(zeros.data, 0, zeros.bytes());
    return zeros;
  }
  Context& context = *port.bound();
  TensorView zeros = context.allocate(DType::kFloat32, gradient.shape, context.stream(Queue::kIn));
  const Convert fill{.to = static_cast<std::byte*>(zeros.data),
                     .count = zeros.count(),
                     .to_type = DType::kFloat32};
  launch_all(context, Queue::kIn, std::vector{fill});
  return zeros;
}

}  // namespace

float* residual_for(const TensorView& gradient, std::optional<TensorView>& residual,
                    const Port& port) {
  if (!residual || residual->count() != gradient.count()) {
    residual = zeros_like(gradient, port);
  } else if (gradient.device.kind == DeviceKind::kHost) {
    if (residual->device.kind != DeviceKind::kHost) residual = on_host(*residual, port);
  } else if (residual->device.kind == DeviceKind::kHost) {
    Context& context = *port.bound();
    residual = context.upload(*residual, context.stream(Queue::kIn));
  }
  return static_cast<float*>(residual->data);
}

TensorView on_host(const TensorView& tensor, const Port& port) {
  if (tensor.device.kind == DeviceKind::kHost) return tensor;
  // Pinned memory is scarce, and the copy may be kept for long.
  TensorView pageable = allocate(tensor.dtype, tensor.shape);
  copy(port.bound()->download(tensor), pageable);
  return pageable;
}

}  // namespace gradwire::gpu

#include "collectives/device/residual.hpp"

#include <algorithm>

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

void read_residual(const TensorView& residual, std::size_t offset, std::span<float> to,
                   const Port& port) {
  // A little at a time, since pinned memory stays in its pool.
  constexpr std::size_t kPartElements = std::size_t{1} << 20;
  TensorView part = residual;
  part.strides.clear();
  for (std::size_t done = 0; done < to.size(); done += part.count()) {
    part.data = static_cast<float*>(residual.data) + offset + done;
    part.shape = {static_cast<std::int64_t>(std::min(kPartElements, to.size() - done))};
    const TensorView here = is_on_host(part) ? part : port.bound()->download(part);
    std::ranges::copy(here.values<const float>(), to.subspan(done).begin());
  }
}

TensorView on_host(const TensorView& tensor, const Port& port) {
  if (tensor.device.kind == DeviceKind::kHost) return tensor;
  // Pinned memory is scarce, and the copy may be kept for long.
  TensorView pageable = allocate(tensor.dtype, tensor.shape);
  copy(port.bound()->download(tensor), pageable);
  return pageable;
}

}  // namespace gradwire::gpu

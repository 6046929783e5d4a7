#include "collectives/device/residual.hpp"

#include <algorithm>

#include "collectives/device/launcher.hpp"

namespace gradwire::gpu {
namespace {

bool is_on_host(const TensorView& tensor) { return tensor.device.kind == DeviceKind::kHost; }

float* values_of(const std::optional<TensorView>& residual) {
  return residual ? static_cast<float*>(residual->data) : nullptr;
}

void move_beside(TensorView& residual, const TensorView& other, const Port& port) {
  if (is_on_host(residual) == is_on_host(other)) return;
  const std::shared_ptr<Context> context = port.bound();
  residual = is_on_host(other) ? on_host(residual, port)
                               : context->upload(residual, context->stream(Queue::kIn));
}

}  // namespace

Feedback feedback_for(const TensorView& gradient, std::optional<TensorView>& before,
                      std::optional<TensorView>& after, const Port& port) {
  const bool has_history = before && before->count() == gradient.count();
  const std::shared_ptr<Context> context = is_on_host(gradient) ? nullptr : port.bound();
  if (has_history) move_beside(*before, gradient, port);
  const float* const history = has_history ? values_of(before) : nullptr;
  if (!after || after->count() != gradient.count() || is_on_host(*after) != is_on_host(gradient)) {
    after = context
                ? context->allocate(DType::kFloat32, gradient.shape, context->stream(Queue::kIn))
                : allocate(DType::kFloat32, gradient.shape);
  }
  return {history, values_of(after)};
}

void weigh_change(const std::optional<TensorView>& before, const TensorView& after, float weight,
                  const Port& port) {
  const bool has_history = before && before->count() == after.count();
  // A second pass may have moved `after` alone to the other kind of memory.
  std::optional<TensorView> start = has_history ? before : std::nullopt;
  const std::shared_ptr<Context> context = is_on_host(after) ? nullptr : port.bound();
  if (start) move_beside(*start, after, port);
  const Interpolate kernel{values_of(start), static_cast<float*>(after.data), after.count(),
                           weight};
  if (context) return launch_all(*context, Queue::kIn, std::vector{kernel});
  for (std::size_t i = 0; i < kernel.count; ++i) kernel.move_one(i);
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

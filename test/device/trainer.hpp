// The program that owns the tensors, on a real GPU or a fake one. Its streams are not gradwire's.
#pragma once

#include <cstring>

#include "collectives/device/context.hpp"
#include "collectives/device/cuda.hpp"
#include "test/support/calls.hpp"

#define SKIP_WITHOUT_GPU()                                                   \
  if (const auto status = gradwire::gpu::cuda_status(); status.devices == 0) \
  GTEST_SKIP() << "this test needs a GPU. CUDA: " << status.cuda

namespace gradwire::test {

class Trainer {
 public:
  explicit Trainer(std::unique_ptr<gpu::Backend> backend, int index = 0)
      : context_(
            std::make_shared<gpu::Context>(std::move(backend), index, std::chrono::seconds(60))) {}

  [[nodiscard]] gpu::Context& context() const { return *context_; }

  /// A tensor with the same strides, which holds garbage until `queue` gets round to computing it.
  TensorView compute(const TensorView& values, gpu::Queue queue = gpu::Queue::kWire) {
    const Shape flat{static_cast<std::int64_t>(values.count())};
    const TensorView& pinned = sources_.emplace_back(context_->allocate_pinned(values.dtype, flat));
    if (values.count() > 0) std::memcpy(pinned.data, values.data, values.bytes());
    TensorView tensor = context_->allocate(values.dtype, flat, context_->stream(queue));
    context_->copy(queue, pinned, tensor);
    tensor.shape = values.shape;
    tensor.strides = values.strides;
    return tensor;
  }

  /// Moves a call's tensors to the GPU, on any two streams.
  void move(Call& call, std::mt19937& random) {
    const auto any_queue = [&] { return random() % 2 == 0 ? gpu::Queue::kWire : gpu::Queue::kOut; };
    std::optional<TensorView>& out = call.options.out;
    const bool in_place = out && out->data == call.input.data;
    if (!in_place && random() % 4 == 0) call.input = transposed_in_memory(call.input);
    call.input = compute(call.input, any_queue());
    if (out) out = in_place ? call.input : compute(*out, any_queue());
  }

  /// Reads on `stream`, which must be the trainer's own if the tensor's operation has not ended.
  [[nodiscard]] TensorView read(TensorView tensor, gpu::Stream stream = nullptr) const {
    if (tensor.device.kind == DeviceKind::kHost) return tensor;
    tensor.stream = stream;
    tensor.event = nullptr;
    return context_->download(tensor);
  }

 private:
  static TensorView transposed_in_memory(const TensorView& matrix) {
    TensorView other = allocate(matrix.dtype, matrix.shape);
    other.strides = {1, std::max<std::int64_t>(matrix.shape[0], 1)};
    copy(matrix, other);
    return other;
  }

  std::shared_ptr<gpu::Context> context_;
  std::vector<TensorView> sources_;
};

}  // namespace gradwire::test

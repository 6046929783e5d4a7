#include "collectives/device/norm.hpp"

#include "collectives/device/launcher.hpp"

namespace gradwire::gpu {

Partials square(Context& context, const TensorView& tensor) {
  SumSquares kernel{static_cast<const std::byte*>(tensor.data), tensor.dtype, tensor.count()};
  Partials partials{context.take(Space::kDevice, SumSquares::kMostPartials * sizeof(double)),
                    kernel.tiles()};
  kernel.partials = partials.values.get();
  launch_all(context, Queue::kOut, std::vector{kernel});
  return partials;
}

void add_partials(DeviceSlice& device_slice, double first,
                  std::span<const Partials* const> partials, std::byte* sum) {
  std::size_t count = 0;
  for (const Partials* some : partials) count += some->count;
  std::byte* const all = device_slice.scratch(Space::kDevice, count * sizeof(double));
  std::vector<Convert> copies;
  copies.reserve(partials.size());
  std::byte* next = all;
  for (const Partials* some : partials) {
    copies.push_back(copy_of(some->values.get(), next, some->count * sizeof(double)));
    next += some->count * sizeof(double);
  }
  launch_all(device_slice.context(), Queue::kOut, copies);
  launch_all(device_slice.context(), Queue::kOut, std::vector{AddPartials{first, all, count, sum}});
}

void add_to_sketch(Context& context, const TensorView& sketch, const TensorView& tensor,
                   std::uint64_t seed) {
  Batch<AddToSketch> batch;
  batch.push_back({static_cast<std::byte*>(sketch.data), static_cast<const std::byte*>(tensor.data),
                   tensor.dtype, tensor.count(), seed});
  if (batch.tiles() == 0) return;
  for (const TensorView* awaited : {&sketch, &tensor}) {
    context.backend().wait(sketch.stream, context.mark(*awaited).get());
  }
  context.backend().launch(sketch.stream, {batch});
  // Whatever its own stream does to the tensor next, such as freeing it, must come after.
  if (tensor.stream != sketch.stream) {
    context.backend().wait(tensor.stream, context.mark(sketch.stream).get());
  }
}

}  // namespace gradwire::gpu

// What a norm needs of tensors on a GPU. All of it is only queued.
#pragma once

#include <span>

#include "collectives/device/device_slice.hpp"

namespace gradwire::gpu {

/// Some float64 values on the device that add up to a tensor's squares.
struct Partials {
  Buffer values;
  std::size_t count = 0;
};

/// On Queue::kOut. The tensor is dense and floating-point.
Partials square(Context& context, const TensorView& tensor);

/// On Queue::kOut: writes the sum of `first` and all `partials` to `sum`, as a float64.
void add_partials(DeviceSlice& device_slice, double first,
                  std::span<const Partials* const> partials, std::byte* sum);

/// On the sketch's stream, once the tensor has been computed. Both are dense.
void add_to_sketch(Context& context, const TensorView& sketch, const TensorView& tensor,
                   std::uint64_t seed);

}  // namespace gradwire::gpu

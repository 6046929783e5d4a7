// A residual lives where its gradient does. These calls wait for no other rank.
#pragma once

#include <optional>

#include "collectives/device/port.hpp"
#include "gradwire/tensor.hpp"

namespace gradwire::gpu {

/// Makes `residual` a float32 tensor of the gradient's size, in its kind of memory, and returns its
/// values. One that is missing or of another size starts from zero.
float* residual_for(const TensorView& gradient, std::optional<TensorView>& residual,
                    const Port& port);

/// `tensor` itself if it is on the host, else a copy there.
TensorView on_host(const TensorView& tensor, const Port& port);

}  // namespace gradwire::gpu

// A residual lives where its gradient does. These calls wait for no other rank.
#pragma once

#include <optional>
#include <span>

#include "collectives/device/port.hpp"
#include "compression/codec.hpp"
#include "gradwire/tensor.hpp"

namespace gradwire::gpu {

/// Readies two residuals, which may be one, for encoding `gradient`: both end up in its kind of
/// memory, and `after` has its size. A `before` that is missing or of another size counts as zeros.
/// `after` has no meaning until the whole gradient has been encoded.
Feedback feedback_for(const TensorView& gradient, std::optional<TensorView>& before,
                      std::optional<TensorView>& after, const Port& port);

/// Keeps only `weight` of what an encoding changed, from `before` to `after` of feedback_for.
void weigh_change(const std::optional<TensorView>& before, const TensorView& after, float weight,
                  const Port& port);

/// Copies the elements from `offset` on, wherever they are.
void read_residual(const TensorView& residual, std::size_t offset, std::span<float> to,
                   const Port& port);

/// `tensor` itself if it is on the host, else a copy there.
TensorView on_host(const TensorView& tensor, const Port& port);

}  // namespace gradwire::gpu

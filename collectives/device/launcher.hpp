// Launches a list of kernels of one type in as few batches as hold them.
#pragma once

#include <vector>

#include "collectives/device/context.hpp"
#include "collectives/device/kernels.hpp"

namespace gradwire::gpu {

template <class Kernel>
void launch_all(Context& context, Queue queue, const std::vector<Kernel>& kernels) {
  for (auto next = kernels.begin(); next != kernels.end();) {
    Launch launch{Batch<Kernel>{}};
    auto& batch = std::get<Batch<Kernel>>(launch.batch);
    for (; next != kernels.end() && batch.size < Batch<Kernel>::kCapacity; ++next) {
      if (next->tiles() > 0) batch.push_back(*next);
    }
    if (batch.size > 0) context.backend().launch(context.stream(queue), launch);
  }
}

}  // namespace gradwire::gpu

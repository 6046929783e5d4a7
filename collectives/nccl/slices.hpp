// Slices that travel by NCCL, and never leave the device.
#pragma once

#include "collectives/algorithms/collective.hpp"
#include "collectives/device/passage.hpp"

namespace gradwire::gpu {

Task run_by_nccl(Passage& passage, Collective collective);

/// Blocks go by send and receive to the owner of their part, and its sum goes back to all.
Task run_by_nccl(Passage& passage, CodedSlice slice);

}  // namespace gradwire::gpu

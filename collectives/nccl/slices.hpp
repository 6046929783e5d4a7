// Slices that travel by NCCL, and never leave the device.
#pragma once

#include "collectives/algorithms/collective.hpp"
#include "collectives/device/device_slice.hpp"

namespace gradwire::gpu {

Task run_by_nccl(DeviceSlice& device_slice, Collective collective);

/// Blocks go by send and receive to the owner of their part, and its sum goes back to all.
Task run_by_nccl(DeviceSlice& device_slice, CodedSlice slice);

}  // namespace gradwire::gpu

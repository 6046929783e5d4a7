// Slices that cross through pinned memory and the host's algorithms, and so give the host's bits.
// The slices of a window overlap: one comes down while another is sent and a third goes up.
#pragma once

#include "collectives/algorithms/collective.hpp"
#include "collectives/device/device_slice.hpp"

namespace gradwire::gpu {

Task run_staged(DeviceSlice& device_slice, Collective collective);

/// The GPU encodes and decodes. Sums that are sent on are made on the host, in the codec's form.
Task run_staged(DeviceSlice& device_slice, CodedSlice slice);

}  // namespace gradwire::gpu

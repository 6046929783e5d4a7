// The entry to the code that nvcc compiles. Both work on the current device.
#pragma once

#include <cuda_runtime_api.h>

namespace gradwire::gpu {

struct Launch;

/// CUDA loads a kernel at its first launch, and may wait for the whole device to do so.
cudaError_t load_kernels();

cudaError_t launch_on(cudaStream_t stream, const Launch& launch);

}  // namespace gradwire::gpu

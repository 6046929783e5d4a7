// What a build has of CUDA. cuda_backend.cpp provides it, or else no_cuda.cpp.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "collectives/device/backend.hpp"

namespace gradwire::gpu {

[[nodiscard]] bool cuda_built();
/// The version as NCCL counts it, in which 22803 is 2.28.3; or zero.
[[nodiscard]] int nccl_built();

struct CudaStatus {
  int devices = 0;
  /// For people: the version and the number of GPUs, or why there are none.
  std::string cuda;
  std::string nccl;
};
[[nodiscard]] CudaStatus cuda_status();

/// Throws InvalidArgument, with the cause, if that GPU cannot be used.
std::unique_ptr<Backend> open_cuda(int index);

/// The GPU that was current when this managed memory was allocated.
int gpu_of_managed(const void* memory);

/// NVTX ranges, which may end on another thread than they began on.
[[nodiscard]] bool profiler_attached();
std::uint64_t begin_range(const std::string& text);
void end_range(std::uint64_t range);

}  // namespace gradwire::gpu

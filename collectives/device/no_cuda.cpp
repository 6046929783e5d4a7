// Stands for CUDA in a build without it.
#include "collectives/device/cuda.hpp"
#include "collectives/nccl/library.hpp"
#include "gradwire/error.hpp"

namespace gradwire::gpu {

bool cuda_built() { return false; }
int nccl_built() { return 0; }

const LoadedNccl& load_nccl() {
  static const LoadedNccl kNone{nullptr, "was built without NCCL"};
  return kNone;
}

CudaStatus cuda_status() { return {0, "not built", "not built"}; }

std::unique_ptr<Backend> open_cuda(int /*index*/) {
  throw InvalidArgument(
      "the tensor is on a GPU, and this build of gradwire has no CUDA: copy it to the host, or "
      "build with the CUDA toolkit and -DGRADWIRE_CUDA=ON");
}

int gpu_of_managed(const void* /*memory*/) { return 0; }  // which open_cuda then refuses

bool profiler_attached() { return false; }
std::uint64_t begin_range(const std::string& /*text*/) { return 0; }
void end_range(std::uint64_t /*range*/) {}

}  // namespace gradwire::gpu

// Takes the place of libgradwire's CUDA in a program that is linked with it, or preloads it. Every
// process then sees the same one GPU, so several ranks stage their tensors, and one uses NCCL.
#include "collectives/device/cuda.hpp"
#include "gradwire/error.hpp"
#include "test/device/fake_gpus.hpp"

namespace gradwire::gpu {

CudaStatus cuda_status() { return {1, "a test double", "a test double"}; }

int gpu_of_managed(const void* /*memory*/) { return 0; }

std::unique_ptr<Backend> open_cuda(int index) {
  static auto* const kGpus = new test::FakeGpus(0);  // outlives every runtime
  if (index != 0) throw InvalidArgument("the test double has one GPU");
  return kGpus->open("the test double");
}

}  // namespace gradwire::gpu

// What a build does on a machine with no GPU.

#include <gmock/gmock.h>

#include "collectives/device/cuda.hpp"
#include "collectives/device/port.hpp"
#include "collectives/nccl/library.hpp"
#include "gradwire/error.hpp"

namespace gradwire::test {
namespace {

TEST(NoGpu, ATensorOnAGpuThatIsNotThereIsRefusedWithTheCause) {
  gpu::Port port({});
  const char* const cause =
      gpu::cuda_built() ? "but CUDA finds" : "this build of gradwire has no CUDA";
  EXPECT_THAT([&] { port.bind(gpu::cuda_status().devices); },
              testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(cause)));
  EXPECT_EQ(port.bound(), nullptr);
}

TEST(NoGpu, TheNcclModuleLoadsIfItWasBuilt) {
  const gpu::LoadedNccl& loaded = gpu::load_nccl();
  EXPECT_EQ(loaded.problem, gpu::nccl_built() == 0 ? "was built without NCCL" : "");
  EXPECT_EQ(loaded.library == nullptr, gpu::nccl_built() == 0);
}

}  // namespace
}  // namespace gradwire::test

// Failures and misuse of CUDA and NCCL, on simulated ranks with fake GPUs.

#include "gradwire/error.hpp"
#include "test/device/gpu_cluster.hpp"

namespace gradwire::test {
namespace {

using namespace std::chrono_literals;
using gpu::Queue;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(GpuFaults, NcclsErrorAbortsEveryCommunicatorBeforeAnyOperationEnds) {
  GpuCluster cluster({0, 1, 2}, impatient());
  const std::vector<OperationPtr> operations = cluster.sum_everywhere(50'000, {.name = "w"});
  ASSERT_TRUE(cluster->run_until([&] { return cluster->coordinator(0).stats().slices > 2; }));
  const TimePoint cut_at = cluster->now();
  cluster.gpus().nccl().cut_off(1);
  for (int rank = 0; rank < 3; ++rank) {
    ASSERT_TRUE(cluster.finish(std::array{operations[rank]}));
    expect_error<Error>(operations[rank], HasSubstr("remote process exited"));
    EXPECT_THAT(cluster->log(rank), testing::Not(HasSubstr("may still be running")));
  }
  EXPECT_LT(cluster->now() - cut_at, 1s);
  EXPECT_EQ(cluster.gpus().nccl().aborted(), 3);

  const std::size_t work = cluster.gpus().launches() + cluster.gpus().bytes_copied();
  for (int i = 0; i < 1000; ++i) cluster.gpus().advance();
  EXPECT_EQ(cluster.gpus().launches() + cluster.gpus().bytes_copied(), work);
}

TEST(GpuFaults, TheTimeoutAbortsACallThatAPeerNeverJoins) {
  GpuCluster cluster({0, 1}, impatient());
  ASSERT_TRUE(cluster.finish(cluster.sum_everywhere(1, {})));
  cluster.gpus().block(cluster->coordinator(1).gpu().bound()->stream(Queue::kWire));
  const int issued = cluster.gpus().nccl().issued();
  const std::vector<OperationPtr> operations = cluster.sum_everywhere(10, {.name = "w"});
  ASSERT_TRUE(cluster->run_until([&] { return cluster.gpus().nccl().issued() == issued + 2; }));
  cluster->stop(1);
  ASSERT_TRUE(cluster.finish(std::array{operations[0]}));
  expect_error<TimeoutError>(operations[0], AllOf(HasSubstr("'w'"), HasSubstr("rank 1")));
  EXPECT_EQ(cluster.gpus().nccl().aborted(), 1);
  EXPECT_THAT(cluster->log(0), testing::Not(HasSubstr("may still be running")));
}

TEST(GpuFaults, RanksThatDisagreeOnHostOrDeviceGetAnErrorAndGoOn) {
  GpuCluster cluster({0, 1}, impatient());
  std::vector<float> on_host(10);
  const std::vector operations = {cluster.sum(0, cluster.counting(0, 10), {.name = "w"}),
                                  cluster.sum(1, view(on_host), {.name = "w"})};
  ASSERT_TRUE(cluster.finish(operations));
  for (const OperationPtr& operation : operations)
    expect_error<MismatchError>(operation, HasSubstr("GPU"));
  const std::vector<OperationPtr> next = cluster.sum_everywhere(10, {.name = "w"});
  ASSERT_TRUE(cluster.finish(next));
  cluster.expect_sum(0, next[0], {0, 1});
}

TEST(GpuFaults, TensorsInTwoPlacesAreRefusedAtTheCall) {
  GpuCluster cluster({0}, impatient());
  std::vector<float> on_host(10);
  TensorView tensor = cluster.counting(0, 10);
  EXPECT_THAT([&] { cluster.sum(0, tensor, {.out = view(on_host)}); },
              ThrowsMessage<InvalidArgument>(HasSubstr("the output is on the host")));
  ASSERT_TRUE(cluster.finish(std::array{cluster.sum(0, tensor, {})}));
  tensor.device.index = 1;
  EXPECT_THAT([&] { cluster.sum(0, tensor, {}); },
              ThrowsMessage<InvalidArgument>(HasSubstr("this rank works on GPU 0")));
}

TEST(GpuFaults, TheTimeoutHoldsWhileAnAllocationIsStuckBehindNccl) {
  Settings settings = impatient();
  settings.timeout = 500ms;
  GpuCluster cluster({0, 1}, settings);
  ASSERT_TRUE(cluster.finish(cluster.sum_everywhere(1, {})));
  const std::vector<OperationPtr> large = cluster.sum_everywhere(50'000, {.name = "large"});
  cluster.gpus().block(cluster->coordinator(1).gpu().bound()->stream(Queue::kWire));
  cluster->run_for(50ms);
  const std::vector<OperationPtr> next = cluster.sum_everywhere(70'000, {.name = "next"});
  cluster.gpus().allocate_behind(cluster->coordinator(0).gpu().bound()->stream(Queue::kWire));
  ASSERT_TRUE(cluster.finish(std::array{large[0], next[0]}));
  EXPECT_THAT(cluster->log(0) + cluster->log(1), HasSubstr("call to allocate memory was held up"));
}

TEST(GpuFaultsDeathTest, ACallThatNothingCanUnblockEndsTheProcess) {
  const auto allocate_behind_an_endless_kernel = [] {
    FakeGpus gpus(0);
    const auto context = std::make_shared<gpu::Context>(gpus.open("gpu"), 0, 100ms);
    gpus.block(context->stream(Queue::kIn));
    gpus.allocate_behind(context->stream(Queue::kIn));
    context->take(gpu::Space::kDevice, 8);
  };
  EXPECT_EXIT(allocate_behind_an_endless_kernel(), testing::ExitedWithCode(1), "still blocked");
}

TEST(GpuFaults, SpareMemoryIsFreedBeforeMemoryRunsOut) {
  FakeGpus gpus(0);
  const auto context = std::make_shared<gpu::Context>(gpus.open("gpu"), 0, 10s);
  gpus.limit_memory(1 << 20);
  for (const std::size_t kib : {512, 768, 256, 1024}) {
    EXPECT_NE(context->take(gpu::Space::kDevice, kib << 10, context->stream(Queue::kIn)), nullptr);
  }
  const gpu::Buffer held = context->take(gpu::Space::kDevice, 512 << 10);
  EXPECT_THAT([&] { context->take(gpu::Space::kDevice, 768 << 10); },
              ThrowsMessage<TransportError>(HasSubstr("786432 bytes of device memory")));
}

TEST(GpuFaults, ACapturingStreamIsRefusedAndNeverAskedAfter) {
  GpuCluster cluster({0}, impatient());
  const TensorView tensor = cluster.counting(0, 700);
  OperationPtr earlier = cluster.sum(0, tensor, {});
  ASSERT_TRUE(cluster.finish(std::array{earlier}));
  const void* const memory = earlier->result.data;

  cluster.gpus().set_capturing(tensor.stream, true);
  const auto refusal = ThrowsMessage<InvalidArgument>(HasSubstr("outside the capture"));
  EXPECT_THAT([&] { cluster.sum(0, tensor, {.name = "w"}); }, refusal);
  EXPECT_THAT([&] { earlier->hold_up(tensor.stream); }, refusal);
  earlier.reset();  // its result goes back to the pool, in the middle of the capture
  const OperationPtr unrelated =
      cluster.sum(0, cluster.counting(0, 700, Queue::kOut), {.name = "w"});
  ASSERT_TRUE(cluster.finish(std::array{unrelated}));
  EXPECT_NE(unrelated->result.data, memory);
  cluster.gpus().set_capturing(tensor.stream, false);
  cluster.expect_sum(0, unrelated, {0});
}

}  // namespace
}  // namespace gradwire::test

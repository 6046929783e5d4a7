// Readiness, lifetimes and the choice of route, on simulated ranks with fake GPUs.

#include "gradwire/error.hpp"
#include "scheduler/device_pacer.hpp"
#include "test/device/gpu_cluster.hpp"

namespace gradwire::test {
namespace {

using namespace std::chrono_literals;
using gpu::Queue;
using gpu::Route;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

class OnEitherRoute : public testing::TestWithParam<Route> {};
INSTANTIATE_TEST_SUITE_P(Gpu, OnEitherRoute, testing::Values(Route::kNccl, Route::kStaged));

TEST_P(OnEitherRoute, AnUncomputedUrgentTensorHoldsUpNothing) {
  GpuCluster cluster({0, 1}, impatient(GetParam()));
  const auto computed = block(cluster, 1, Queue::kOut);
  std::vector<OperationPtr> urgent;
  for (const int rank : {0, 1})
    urgent.push_back(cluster.sum(rank, cluster.counting(rank, 3000, Queue::kOut),
                                 {.name = "first", .priority = 9}));
  const std::vector<OperationPtr> late = cluster.sum_everywhere(9000, {.name = "last"});
  ASSERT_TRUE(cluster.finish(late));
  EXPECT_FALSE(urgent[0]->done() || urgent[1]->done());
  *computed = true;
  ASSERT_TRUE(cluster.finish(urgent));
  for (const int rank : {0, 1}) cluster.expect_sum(rank, urgent[rank], {0, 1});
}

TEST_P(OnEitherRoute, AnEventStandsForItsStream) {
  GpuCluster cluster({0}, impatient(GetParam()));
  const auto computed = block(cluster, 0, Queue::kOut);
  TensorView tensor = cluster.counting(0, 100, Queue::kOut);
  const gpu::Event event = cluster.trainer(0).context().mark(Queue::kOut);
  tensor.event = event.get();
  block(cluster, 0, Queue::kOut);  // for good: the stream itself never gets further
  const OperationPtr operation = cluster.sum(0, tensor, {});
  cluster->run_for(100ms);
  EXPECT_FALSE(operation->done());
  *computed = true;
  ASSERT_TRUE(cluster.finish(std::array{operation}));
  cluster.expect_sum(0, operation, {0});
}

TEST_P(OnEitherRoute, AnUrgentTensorOvertakesALargeOneUnderWay) {
  GpuCluster cluster({0, 1}, impatient(GetParam()));
  const std::vector<OperationPtr> large = cluster.sum_everywhere(200'000, {.name = "large"});
  ASSERT_TRUE(cluster->run_until([&] { return cluster->coordinator(0).stats().slices > 10; }));
  ASSERT_TRUE(cluster.finish(cluster.sum_everywhere(10, {.name = "urgent", .priority = 1})));
  EXPECT_FALSE(large[0]->done());
  ASSERT_TRUE(cluster.finish(large));
  cluster.expect_sum(1, large[1], {0, 1});
}

TEST_P(OnEitherRoute, AnInputIsHeldUntilTheGpuHasFinishedWithIt) {
  GpuCluster cluster({0, 1}, impatient(GetParam()));
  ASSERT_TRUE(cluster.finish(cluster.sum_everywhere(1, {})));
  const auto moving =
      cluster.gpus().block(cluster->coordinator(0).gpu().bound()->stream(Queue::kIn));
  std::vector<OperationPtr> operations;
  std::weak_ptr<void> input;
  for (const int rank : {1, 0}) {
    const TensorView tensor = cluster.counting(rank, 500);
    input = tensor.owner;
    operations.push_back(cluster.sum(rank, tensor, {}));
  }
  cluster->run_for(100ms);
  EXPECT_FALSE(input.expired() || operations[1]->done());
  *moving = true;
  ASSERT_TRUE(cluster.finish(operations));
  EXPECT_TRUE(input.expired());
  cluster.expect_sum(0, operations[1], {0, 1});
}

TEST_P(OnEitherRoute, AConsumerCanQueueBehindAResultThatIsNotThereYet) {
  GpuCluster cluster({0, 1}, impatient(GetParam()));
  ASSERT_TRUE(cluster.finish(cluster.sum_everywhere(1, {})));
  const auto moving =
      cluster.gpus().block(cluster->coordinator(0).gpu().bound()->stream(Queue::kOut));
  const std::vector<OperationPtr> operations = cluster.sum_everywhere(3, {.postscale = 2});
  ASSERT_TRUE(cluster->run_until([&] { return operations[0]->hold_up != nullptr; }));

  gpu::Context& consumer = cluster.trainer(0).context();
  operations[0]->hold_up(consumer.stream(Queue::kOut));
  const TensorView seen = consumer.allocate_pinned(DType::kFloat32, {3});
  consumer.copy(Queue::kOut, operations[0]->result, seen);
  const gpu::Event consumed = consumer.mark(Queue::kOut);
  cluster->run_for(100ms);
  EXPECT_FALSE(operations[0]->done() || consumer.has_happened(consumed));
  *moving = true;
  consumer.wait(consumed);
  EXPECT_THAT(seen.values<float>(), testing::ElementsAre(2000, 2004, 2008));
}

TEST_P(OnEitherRoute, ADroppedResultIsNotReusedWhileAStreamMayStillReadIt) {
  GpuCluster cluster({0}, impatient(GetParam()));
  const auto result_of = [&](Queue queue) {
    const OperationPtr operation = cluster.sum(0, cluster.counting(0, 700, queue), {});
    EXPECT_TRUE(cluster.finish(std::array{operation}));
    return operation->result;
  };
  TensorView first = result_of(Queue::kOut);
  const void* const memory = first.data;
  gpu::Context& trainer = cluster.trainer(0).context();
  gpu::Context::note_use(first, trainer.stream(Queue::kIn));
  const std::map<Queue, std::shared_ptr<bool>> readers = {
      {Queue::kOut, block(cluster, 0, Queue::kOut)}, {Queue::kIn, block(cluster, 0, Queue::kIn)}};
  first = {};
  std::vector<TensorView> later;
  for (const Queue queue : {Queue::kOut, Queue::kIn}) {
    EXPECT_NE(later.emplace_back(result_of(Queue::kWire)).data, memory);
    *readers.at(queue) = true;
    trainer.wait(trainer.mark(queue));
  }
  EXPECT_EQ(result_of(Queue::kWire).data, memory);
}

TEST_P(OnEitherRoute, TheSteadyStateAllocatesNothing) {
  GpuCluster cluster({0, 1, 2}, impatient(GetParam()));
  std::vector<TensorView> tensors;
  tensors.reserve(9);
  for (int i = 0; i < 9; ++i) tensors.push_back(cluster.counting(i % 3, 4096));
  const auto allocations_in = [&](int steps) {
    const std::size_t before = cluster.gpus().allocations();
    for (int i = 0; i < steps * 3; ++i) {
      const char* const spec = std::array{"none", "2bit", "topk"}.at(i % 3);
      std::vector<OperationPtr> operations;
      for (int rank = 0; rank < 3; ++rank) {
        const TensorView& tensor = tensors[i % 3 * 3 + rank];
        operations.push_back(cluster.sum(rank, tensor,
                                         {.name = spec,
                                          .out = tensor,
                                          .op = ReduceOp::kAverage,
                                          .compression = Compression::parse(spec)}));
      }
      EXPECT_TRUE(cluster.finish(operations));
    }
    return cluster.gpus().allocations() - before;
  };
  EXPECT_GT(allocations_in(60), 0);
  EXPECT_EQ(allocations_in(10), 0);
}

TEST_P(OnEitherRoute, AStreamThatNeverRunsIsNamedAtTheTimeout) {
  GpuCluster cluster({0, 1}, impatient(GetParam()));
  block(cluster, 1, Queue::kWire);
  const std::vector<OperationPtr> operations = cluster.sum_everywhere(10, {.name = "w"});
  ASSERT_TRUE(cluster.finish(operations));
  expect_error<Error>(operations[0], HasSubstr("'w'"));
  expect_error<Error>(operations[1], HasSubstr("'w'"));
  EXPECT_THAT(cluster->log(1), HasSubstr("'w' waits for its stream on this rank's GPU"));
}

TEST_P(OnEitherRoute, AFaultOfTheGpuFailsEveryRank) {
  GpuCluster cluster({0, 1}, impatient(GetParam()));
  const std::vector<OperationPtr> operations = cluster.sum_everywhere(50'000, {.name = "w"});
  ASSERT_TRUE(cluster->run_until([&] { return cluster->coordinator(0).stats().slices > 2; }));
  cluster.gpus().break_down();
  ASSERT_TRUE(cluster.finish(operations));
  for (const OperationPtr& operation : operations)
    expect_error<Error>(operation, HasSubstr("illegal memory"));
}

TEST_P(OnEitherRoute, ANameIsFreeOnceItsWorkIsQueued) {
  GpuCluster cluster({0, 1}, impatient(GetParam()));
  ASSERT_TRUE(cluster.finish(cluster.sum_everywhere(1, {})));
  const auto moving =
      cluster.gpus().block(cluster->coordinator(0).gpu().bound()->stream(Queue::kOut));
  const std::vector<OperationPtr> first = cluster.sum_everywhere(3, {.name = "w"});
  ASSERT_TRUE(cluster->run_until([&] { return first[0]->hold_up && first[1]->done(); }));
  ASSERT_FALSE(first[0]->done());
  const OperationPtr second = cluster.sum(0, cluster.counting(0, 5), {.name = "w"});
  *moving = true;
  ASSERT_TRUE(cluster.finish(first));
  EXPECT_THROW(cluster.sum(0, cluster.counting(0, 5), {.name = "w"}), InvalidArgument);
  ASSERT_TRUE(
      cluster.finish(std::array{second, cluster.sum(1, cluster.counting(1, 5), {.name = "w"})}));
  cluster.expect_sum(0, first[0], {0, 1});
  cluster.expect_sum(0, second, {0, 1});
}

TEST(GpuHost, QueuesANormOverNcclWithNoWaitForTheGpu) {
  GpuCluster cluster({0, 1, 2}, impatient());
  ASSERT_TRUE(cluster.finish(cluster.sum_everywhere(1, {})));
  std::vector<std::shared_ptr<bool>> computed;
  std::vector<OperationPtr> norms;
  for (const int rank : {0, 1, 2}) {
    computed.push_back(block(cluster, rank, Queue::kWire));
    cluster.sum(rank, cluster.counting(rank, 9000), {.name = "last", .in_norm = true});
    cluster.sum(rank, cluster.counting(rank, 2), {.name = "first", .priority = 1, .in_norm = true});
    gpu::Context& trainer = cluster.trainer(rank).context();
    const TensorView out = trainer.allocate(DType::kFloat64, {}, trainer.stream(Queue::kWire));
    norms.push_back(cluster->submit(rank, make_norm({"first", "last"}, "norm", out)));
    norms.back()->hurry();
  }
  ASSERT_TRUE(cluster->run_until([&] { return norms[0]->hold_up && norms[2]->hold_up; }));
  EXPECT_FALSE(norms[0]->done());
  for (const auto& flag : computed) *flag = true;
  ASSERT_TRUE(cluster.finish(norms));
  double squares = 3000.0 * 3000 + 3003.0 * 3003;
  for (int i = 0; i < 9000; ++i) squares += (3.0 * i + 3000) * (3.0 * i + 3000);
  EXPECT_EQ(cluster.trainer(1).read(norms[1]->result).values<double>()[0], squares);
}

// The GPUs have not even begun the backward pass, so any wait for them would last for ever.
TEST(GpuHost, QueuesAWholeStepOverNcclWithNoWaitForTheGpu) {
  GpuCluster cluster({0, 1, 2}, impatient());
  ASSERT_TRUE(cluster.finish(cluster.sum_everywhere(1, {})));
  std::vector<std::shared_ptr<bool>> backward;
  for (const int rank : {0, 1, 2}) backward.push_back(block(cluster, rank, Queue::kWire));
  std::vector<std::vector<OperationPtr>> gradients;
  for (int layer = 4; layer >= 0; --layer) {
    gradients.push_back(cluster.sum_everywhere(
        layer % 2 == 0 ? 9000 : 7, {.name = std::to_string(layer), .priority = -layer}));
  }
  const int host_waits = static_cast<int>(std::ranges::count_if(
      gradients, [&](const auto& gradient) { return !cluster.queues_soon(gradient); }));
  EXPECT_EQ(host_waits, 0);
  EXPECT_FALSE(gradients.front()[0]->done());

  for (const auto& running : backward) *running = true;
  for (const std::vector<OperationPtr>& gradient : gradients) {
    ASSERT_TRUE(cluster.finish(gradient));
    for (const int rank : {0, 1, 2}) cluster.expect_sum(rank, gradient[rank], {0, 1, 2});
  }
}

TEST(GpuHost, WaitsRatherThanPutAnUncomputedTensorAheadOfALessUrgentOne) {
  GpuCluster cluster({0, 1}, impatient());
  ASSERT_TRUE(cluster.finish(cluster.sum_everywhere(1, {})));
  const auto last_layer = block(cluster, 0, Queue::kWire);
  const std::vector<OperationPtr> last = cluster.sum_everywhere(9000, {.name = "last"});
  const auto first_layer = block(cluster, 0, Queue::kWire);
  const std::vector<OperationPtr> first =
      cluster.sum_everywhere(9000, {.name = "first", .priority = 1});
  EXPECT_FALSE(cluster.queues_soon(first));
  *last_layer = true;
  ASSERT_TRUE(cluster.finish(last));
  EXPECT_TRUE(cluster.queues_soon(first));
  *first_layer = true;
  ASSERT_TRUE(cluster.finish(first));
  cluster.expect_sum(1, first[1], {0, 1});
}

TEST(GpuRoute, ALoneTensorsAverageIsTheSumDividedLikeAFusedOnes) {
  GpuCluster cluster({0, 1, 2}, impatient());
  std::vector<OperationPtr> operations;
  for (const int rank : {0, 1, 2}) {
    std::vector<float> values{static_cast<float>(1 << rank), static_cast<float>(rank % 2 + 3)};
    operations.push_back(
        cluster.sum(rank, cluster.trainer(rank).compute(view(values)), {.op = ReduceOp::kAverage}));
  }
  ASSERT_TRUE(cluster.finish(operations));
  const TensorView result = cluster.trainer(0).read(operations[0]->result);
  EXPECT_THAT(result.values<float>(), testing::ElementsAre(7.0F / 3, 10.0F / 3));
}

TEST(GpuRoute, AnNcclThatFailsToStartOnOneRankLeavesAllStaging) {
  GpuCluster cluster({0, 1, 2}, impatient());
  cluster.gpus().nccl().fail_to_start(1);
  const std::vector<OperationPtr> operations = cluster.sum_everywhere(5000, {});
  ASSERT_TRUE(cluster.finish(operations));
  for (const int rank : {0, 1, 2}) cluster.expect_sum(rank, operations[rank], {0, 1, 2});
  EXPECT_THAT(cluster->log(0),
              AllOf(HasSubstr("staged"), HasSubstr("rank 1 could not start NCCL: Duplicate GPU")));
  EXPECT_EQ(cluster.gpus().nccl().aborted(), 3);

  GpuCluster forced({0, 1}, impatient(Route::kNccl));
  forced.gpus().nccl().fail_to_start(1);
  const std::vector<OperationPtr> refused = forced.sum_everywhere(5000, {});
  ASSERT_TRUE(forced.finish(refused));
  for (const OperationPtr& operation : refused)
    expect_error<Error>(operation, HasSubstr("Duplicate GPU"));
}

TEST(GpuRoute, GradwiresNcclNeverRunsBesideAnotherLibrarys) {
  GpuCluster earlier({0, 1}, impatient());
  ASSERT_TRUE(earlier.finish(earlier.sum_everywhere(1, {})));
  gpu::has_foreign_nccl() = true;
  EXPECT_THAT([&] { earlier.sum_everywhere(1, {}); },
              ThrowsMessage<StateError>(HasSubstr("GRADWIRE_GPU_ROUTE=staged")));

  GpuCluster later({0, 1}, impatient());
  const std::vector<OperationPtr> operations = later.sum_everywhere(5000, {});
  EXPECT_TRUE(later.finish(operations));
  gpu::has_foreign_nccl() = false;
  later.expect_sum(1, operations[1], {0, 1});
  EXPECT_EQ(later.gpus().nccl().started(), 0);
  EXPECT_THAT(later->log(0), HasSubstr("PyTorch's NCCL backend"));
}

TEST(GpuRoute, FallingBackToStagingIsSaidWithItsReason) {
  for (const auto& [hardware, reason] :
       {std::pair<Hardware, const char*>{{.shared_gpu = true}, "ranks 0 and 1 share a GPU"},
        {{.nccl_problem = "was built without NCCL"}, "rank 0 was built without NCCL"}}) {
    GpuCluster cluster({0, 0}, impatient(), 0, hardware);
    const std::vector<OperationPtr> operations = cluster.sum_everywhere(5000, {});
    ASSERT_TRUE(cluster.finish(operations));
    cluster.expect_sum(1, operations[1], {0, 1});
    EXPECT_THAT(cluster->log(0), AllOf(HasSubstr("staged"), HasSubstr(reason)));

    GpuCluster forced({0, 0}, impatient(Route::kNccl), 0, hardware);
    const std::vector<OperationPtr> refused = forced.sum_everywhere(5000, {});
    ASSERT_TRUE(forced.finish(refused));
    for (const OperationPtr& operation : refused) expect_error<Error>(operation, HasSubstr(reason));
  }
}

TEST(GpuRoute, ARankThatJoinsWithoutEverUsingItsGpuStillRelays) {
  GpuCluster cluster({0, 1, 2}, impatient());
  const auto joined = cluster->join(1);
  const std::vector operations = {cluster.sum(0, cluster.counting(0, 9000), {}),
                                  cluster.sum(2, cluster.counting(2, 9000), {})};
  ASSERT_TRUE(cluster.finish(operations));
  cluster.expect_sum(2, operations[1], {0, 2});
  EXPECT_THAT(cluster->log(0), HasSubstr("rank 1 has joined"));
  EXPECT_EQ(cluster->coordinator(1).gpu().bound(), nullptr);
}

TEST(GpuRoute, OnlyEncodedBytesCrossTheBus) {
  GpuCluster cluster({0, 1}, {.gpu_route = Route::kStaged});
  constexpr std::size_t kCount = 100'000;
  ASSERT_TRUE(cluster.finish(
      cluster.sum_everywhere(kCount, {.name = "w", .compression = Compression::parse("2bit")})));
  // The trainers uploaded their tensors. Then each rank's block went down, and both blocks up.
  EXPECT_LT(cluster.gpus().bytes_copied() - 2 * kCount * sizeof(float), 2 * 3 * kCount / 4 + 1000);
}

TEST(GpuRoute, SmallTensorsShareOnePackOneCallAndOneUnpack) {
  GpuCluster cluster({0, 1}, {});
  ASSERT_TRUE(cluster.finish(cluster.sum_everywhere(1, {})));
  const std::size_t launches = cluster.gpus().launches();
  const int issued = cluster.gpus().nccl().issued();
  std::vector<OperationPtr> operations;
  operations.reserve(60);
  for (int i = 0; i < 60; ++i)
    operations.push_back(cluster.sum(i % 2, cluster.counting(i % 2, 10 + i / 2), {}));
  for (const int rank : {0, 1})
    cluster.trainer(rank).context().wait(cluster.trainer(rank).context().mark(Queue::kWire));
  for (int i = 0; i < 2000; ++i) cluster.gpus().advance();
  ASSERT_TRUE(cluster.finish(operations));
  EXPECT_EQ(cluster.gpus().nccl().issued() - issued, 2);
  EXPECT_EQ(cluster.gpus().launches() - launches, 4);
  cluster.expect_sum(1, operations.back(), {0, 1});
}

TEST(DevicePacer, ASliceHoldsAboutAMillisecondOfTheObservedRate) {
  for (const double bytes_per_second : {1e9, 2e10}) {
    DevicePacer pacer({.ranks = 2, .hosts = 2}, {});
    TimePoint now{};
    for (int i = 0; i < 60; ++i) {
      const std::size_t bytes = pacer.slice_bytes();
      now += from_seconds(static_cast<double>(bytes) / bytes_per_second);
      pacer.on_finish({}, now, bytes);
    }
    EXPECT_THAT(static_cast<double>(pacer.slice_bytes()) / bytes_per_second,
                AllOf(testing::Gt(0.5e-3), testing::Le(1e-3)));
  }
}

}  // namespace
}  // namespace gradwire::test

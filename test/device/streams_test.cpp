// Readiness, lifetimes, the choice of route and failures, on simulated ranks with fake GPUs.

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

Settings impatient(Route route = Route::kAuto) {
  return {.pace = {.slice_bytes = 4096}, .gpu_route = route, .stall_warning = 1s, .timeout = 3s};
}

template <class Error, class Matcher>
void expect_error(const Request& request, const Matcher& matcher) {
  ASSERT_TRUE(request->error());
  EXPECT_THAT([&] { std::rethrow_exception(request->error()); }, ThrowsMessage<Error>(matcher));
}

std::shared_ptr<bool> block(GpuCluster& cluster, int rank, Queue queue) {
  return cluster.gpus().block(cluster.trainer(rank).context().stream(queue));
}

class OnEitherRoute : public testing::TestWithParam<Route> {};
INSTANTIATE_TEST_SUITE_P(Gpu, OnEitherRoute, testing::Values(Route::kNccl, Route::kStaged));

TEST_P(OnEitherRoute, AnUncomputedUrgentTensorHoldsUpNothing) {
  GpuCluster cluster({0, 1}, impatient(GetParam()));
  const auto computed = block(cluster, 1, Queue::kOut);
  std::vector<Request> urgent;
  for (const int rank : {0, 1})
    urgent.push_back(cluster.sum(rank, cluster.counting(rank, 3000, Queue::kOut),
                                 {.name = "first", .priority = 9}));
  const std::vector<Request> late = cluster.sum_everywhere(9000, {.name = "last"});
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
  const Request request = cluster.sum(0, tensor, {});
  cluster->run_for(100ms);
  EXPECT_FALSE(request->done());
  *computed = true;
  ASSERT_TRUE(cluster.finish(std::array{request}));
  cluster.expect_sum(0, request, {0});
}

TEST_P(OnEitherRoute, AnUrgentTensorOvertakesALargeOneUnderWay) {
  GpuCluster cluster({0, 1}, impatient(GetParam()));
  const std::vector<Request> large = cluster.sum_everywhere(200'000, {.name = "large"});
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
  std::vector<Request> requests;
  std::weak_ptr<void> input;
  for (const int rank : {1, 0}) {
    const TensorView tensor = cluster.counting(rank, 500);
    input = tensor.owner;
    requests.push_back(cluster.sum(rank, tensor, {}));
  }
  cluster->run_for(100ms);
  EXPECT_FALSE(input.expired() || requests[1]->done());
  *moving = true;
  ASSERT_TRUE(cluster.finish(requests));
  EXPECT_TRUE(input.expired());
  cluster.expect_sum(0, requests[1], {0, 1});
}

TEST_P(OnEitherRoute, AConsumerCanQueueBehindAResultThatIsNotThereYet) {
  GpuCluster cluster({0, 1}, impatient(GetParam()));
  ASSERT_TRUE(cluster.finish(cluster.sum_everywhere(1, {})));
  const auto moving =
      cluster.gpus().block(cluster->coordinator(0).gpu().bound()->stream(Queue::kOut));
  const std::vector<Request> requests = cluster.sum_everywhere(3, {.postscale = 2});
  ASSERT_TRUE(cluster->run_until([&] { return requests[0]->hold_up != nullptr; }));

  gpu::Context& consumer = cluster.trainer(0).context();
  requests[0]->hold_up(consumer.stream(Queue::kOut));
  const TensorView seen = consumer.allocate_pinned(DType::kFloat32, {3});
  consumer.copy(Queue::kOut, requests[0]->result, seen);
  const gpu::Event consumed = consumer.mark(Queue::kOut);
  cluster->run_for(100ms);
  EXPECT_FALSE(requests[0]->done() || consumer.has_happened(consumed));
  *moving = true;
  consumer.wait(consumed);
  EXPECT_THAT(seen.values<float>(), testing::ElementsAre(2000, 2004, 2008));
}

TEST_P(OnEitherRoute, ADroppedResultIsNotReusedWhileAStreamMayStillReadIt) {
  GpuCluster cluster({0}, impatient(GetParam()));
  const auto result_of = [&](Queue queue) {
    const Request request = cluster.sum(0, cluster.counting(0, 700, queue), {});
    EXPECT_TRUE(cluster.finish(std::array{request}));
    return request->result;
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
      std::vector<Request> requests;
      for (int rank = 0; rank < 3; ++rank) {
        const TensorView& tensor = tensors[i % 3 * 3 + rank];
        requests.push_back(cluster.sum(rank, tensor,
                                       {.name = spec,
                                        .out = tensor,
                                        .op = ReduceOp::kAverage,
                                        .compression = Compression::parse(spec)}));
      }
      EXPECT_TRUE(cluster.finish(requests));
    }
    return cluster.gpus().allocations() - before;
  };
  EXPECT_GT(allocations_in(60), 0);
  EXPECT_EQ(allocations_in(10), 0);
}

TEST_P(OnEitherRoute, AStreamThatNeverRunsIsNamedAtTheTimeout) {
  GpuCluster cluster({0, 1}, impatient(GetParam()));
  block(cluster, 1, Queue::kWire);
  const std::vector<Request> requests = cluster.sum_everywhere(10, {.name = "w"});
  ASSERT_TRUE(cluster.finish(requests));
  expect_error<Error>(requests[0], HasSubstr("'w'"));
  expect_error<Error>(requests[1], HasSubstr("'w'"));
  EXPECT_THAT(cluster->log(1), HasSubstr("'w' waits for its stream on this rank's GPU"));
}

TEST_P(OnEitherRoute, AFaultOfTheGpuFailsEveryRank) {
  GpuCluster cluster({0, 1}, impatient(GetParam()));
  const std::vector<Request> requests = cluster.sum_everywhere(50'000, {.name = "w"});
  ASSERT_TRUE(cluster->run_until([&] { return cluster->coordinator(0).stats().slices > 2; }));
  cluster.gpus().break_down();
  ASSERT_TRUE(cluster.finish(requests));
  for (const Request& request : requests) expect_error<Error>(request, HasSubstr("illegal memory"));
}

TEST(GpuFaults, NcclsErrorAbortsEveryCommunicatorBeforeAnyOperationEnds) {
  GpuCluster cluster({0, 1, 2}, impatient());
  const std::vector<Request> requests = cluster.sum_everywhere(50'000, {.name = "w"});
  ASSERT_TRUE(cluster->run_until([&] { return cluster->coordinator(0).stats().slices > 2; }));
  const TimePoint cut_at = cluster->now();
  cluster.gpus().nccl().cut_off(1);
  for (int rank = 0; rank < 3; ++rank) {
    ASSERT_TRUE(cluster.finish(std::array{requests[rank]}));
    expect_error<Error>(requests[rank], HasSubstr("remote process exited"));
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
  const std::vector<Request> requests = cluster.sum_everywhere(10, {.name = "w"});
  ASSERT_TRUE(cluster->run_until([&] { return cluster.gpus().nccl().issued() == issued + 2; }));
  cluster->stop(1);
  ASSERT_TRUE(cluster.finish(std::array{requests[0]}));
  expect_error<TimeoutError>(requests[0], AllOf(HasSubstr("'w'"), HasSubstr("rank 1")));
  EXPECT_EQ(cluster.gpus().nccl().aborted(), 1);
  EXPECT_THAT(cluster->log(0), testing::Not(HasSubstr("may still be running")));
}

TEST(GpuFaults, RanksThatDisagreeOnHostOrDeviceGetAnErrorAndGoOn) {
  GpuCluster cluster({0, 1}, impatient());
  std::vector<float> on_host(10);
  const std::vector requests = {cluster.sum(0, cluster.counting(0, 10), {.name = "w"}),
                                cluster.sum(1, view(on_host), {.name = "w"})};
  ASSERT_TRUE(cluster.finish(requests));
  for (const Request& request : requests) expect_error<MismatchError>(request, HasSubstr("GPU"));
  const std::vector<Request> next = cluster.sum_everywhere(10, {.name = "w"});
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

TEST(GpuRoute, FallingBackToStagingIsSaidWithItsReason) {
  for (const auto& [hardware, reason] :
       {std::pair<Hardware, const char*>{{.shared_gpu = true}, "ranks 0 and 1 share a GPU"},
        {{.nccl_problem = "was built without NCCL"}, "rank 0 was built without NCCL"}}) {
    GpuCluster cluster({0, 0}, impatient(), 0, hardware);
    const std::vector<Request> requests = cluster.sum_everywhere(5000, {});
    ASSERT_TRUE(cluster.finish(requests));
    cluster.expect_sum(1, requests[1], {0, 1});
    EXPECT_THAT(cluster->log(0), AllOf(HasSubstr("staged"), HasSubstr(reason)));

    GpuCluster forced({0, 0}, impatient(Route::kNccl), 0, hardware);
    const std::vector<Request> refused = forced.sum_everywhere(5000, {});
    ASSERT_TRUE(forced.finish(refused));
    for (const Request& request : refused) expect_error<Error>(request, HasSubstr(reason));
  }
}

TEST(GpuRoute, ARankThatJoinsWithoutEverUsingItsGpuStillRelays) {
  GpuCluster cluster({0, 1, 2}, impatient());
  const auto joined = cluster->join(1);
  const std::vector requests = {cluster.sum(0, cluster.counting(0, 9000), {}),
                                cluster.sum(2, cluster.counting(2, 9000), {})};
  ASSERT_TRUE(cluster.finish(requests));
  cluster.expect_sum(2, requests[1], {0, 2});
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
  std::vector<Request> requests;
  requests.reserve(60);
  for (int i = 0; i < 60; ++i)
    requests.push_back(cluster.sum(i % 2, cluster.counting(i % 2, 10 + i / 2), {}));
  for (const int rank : {0, 1})
    cluster.trainer(rank).context().wait(cluster.trainer(rank).context().mark(Queue::kWire));
  for (int i = 0; i < 2000; ++i) cluster.gpus().advance();
  ASSERT_TRUE(cluster.finish(requests));
  EXPECT_EQ(cluster.gpus().nccl().issued() - issued, 2);
  EXPECT_EQ(cluster.gpus().launches() - launches, 4);
  cluster.expect_sum(1, requests.back(), {0, 1});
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

// Priorities, the cost of negotiation, and faults, on simulated ranks.

#include <gmock/gmock.h>

#include <numeric>

#include "runtime/lane/lane.hpp"
#include "runtime/negotiation/ballot.hpp"
#include "runtime/negotiation/tensor_cache.hpp"
#include "test/support/cluster.hpp"

namespace gradwire::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

const Settings kImpatient{.pace = {.slice_bytes = 1024}, .stall_warning = 1s, .timeout = 3s};

TensorView counting(Shape shape, int rank = 0) {
  TensorView tensor = allocate(DType::kInt32, std::move(shape));
  const auto values = tensor.values<std::int32_t>();
  std::iota(values.begin(), values.end(), 100 * rank);
  return tensor;
}

OperationPtr sum(Cluster& cluster, int rank, const std::string& name, Shape shape = {4},
                 int priority = 0) {
  return cluster.submit(
      rank, make_allreduce(counting(std::move(shape), rank), {.name = name, .priority = priority}));
}

std::vector<OperationPtr> sum_everywhere(Cluster& cluster, const std::string& name,
                                         const Shape& shape) {
  std::vector<OperationPtr> operations;
  operations.reserve(cluster.size());
  for (int rank = 0; rank < cluster.size(); ++rank)
    operations.push_back(sum(cluster, rank, name, shape));
  return operations;
}

void wait(Cluster& cluster, const std::shared_ptr<Completion>& completion) {
  ASSERT_TRUE(cluster.run_until([&] { return completion->done(); }));
  if (completion->error()) std::rethrow_exception(completion->error());
}

void wait(Cluster& cluster, const std::vector<OperationPtr>& operations) {
  for (const OperationPtr& operation : operations) wait(cluster, operation);
}

template <class Error, class Matcher>
void expect_error(Cluster& cluster, const std::shared_ptr<Completion>& completion,
                  const Matcher& matcher) {
  EXPECT_THAT([&] { wait(cluster, completion); }, ThrowsMessage<Error>(matcher));
}

TEST(StartUp, ABallotThatArrivesBeforeTheFirstLaneIsOpenIsNotLost) {
  Network network(/*ranks=*/2, /*seed=*/0, 300us);
  std::deque<Coordinator> coordinators;
  for (const int rank : {0, 1}) {
    coordinators.emplace_back(network.endpoint(rank), Placement{{0, 1}}, Settings{},
                              [](Severity, std::string_view) {});
  }
  TimePoint now{};
  std::vector<OperationPtr> operations;
  for (Coordinator& starting : coordinators) {
    const auto lane = starting.open_lane(starting.reserve_channel(), {0, 1}, 0);
    operations.push_back(make_allreduce(counting({4}), {.name = "first"}));
    lane->names().claim("first");
    starting.run(now, [&] { lane->submit(operations.back()); });
    for (int tick = 0; tick < 1000; ++tick) {
      network.advance(now += 100us);
      for (Coordinator& coordinator : coordinators) coordinator.step(now);
    }
  }
  for (const OperationPtr& operation : operations)
    EXPECT_TRUE(operation->done() && !operation->error());
}

TEST(IdleGroups, AreNotSteppedUntilAMessageComes) {
  struct Counting final : Service {
    void on_message(int /*source*/, ConstBytes /*body*/) override {}
    bool step() override { return ++steps, false; }
    [[nodiscard]] bool is_at_rest() const override { return true; }
    [[nodiscard]] PollHint poll_hint() const override { return {}; }
    [[nodiscard]] std::optional<TimePoint> waiting_since() const override { return {}; }
    [[nodiscard]] std::string describe_wait() const override { return {}; }
    void leave() override {}
    [[nodiscard]] bool finished() const override { return false; }
    void fail(const std::exception_ptr& /*error*/) override {}
    int steps = 0;
  };
  Cluster cluster({0}, {});
  Coordinator& coordinator = cluster.coordinator(0);
  const auto service = std::make_shared<Counting>();
  const Channel channel = coordinator.reserve_channel();
  coordinator.open(channel, service);
  cluster.run_for(10ms);
  EXPECT_TRUE(cluster.lane(0).is_at_rest());
  service->steps = 0;
  wait(cluster, sum(cluster, 0, "w"));
  EXPECT_EQ(service->steps, 0);
  coordinator.post(0, ServiceHost::message(channel));
  cluster.run_for(1ms);
  EXPECT_GT(service->steps, 0);
}

TEST(Priority, TheHighestThatAnyRankGivesOvertakesATensorUnderWayUnlessFifo) {
  for (const Policy policy : {Policy::kPriority, Policy::kFifo}) {
    Cluster cluster({0, 1},
                    {.pace = {.slice_bytes = 1024, .window_bytes = 2048}, .policy = policy});
    const auto large = sum_everywhere(cluster, "large", {100000});
    ASSERT_TRUE(cluster.run_until([&] { return cluster.coordinator(0).stats().slices > 10; }));
    const OperationPtr urgent = sum(cluster, 0, "urgent", {4}, -5);
    sum(cluster, 1, "urgent", {4}, 1);
    wait(cluster, urgent);
    EXPECT_EQ(cluster.coordinator(0).stats().slices < 30, policy == Policy::kPriority);
    wait(cluster, large);
  }
}

std::uint64_t bytes_to_negotiate(Cluster& cluster, int tensors) {
  const std::uint64_t before = cluster.coordinator(0).stats().negotiation_bytes;
  std::vector<OperationPtr> operations;
  for (int i = 0; i < tensors; ++i) {
    for (OperationPtr& one : sum_everywhere(cluster, "t" + std::to_string(i), {1}))
      operations.push_back(one);
  }
  wait(cluster, operations);
  return cluster.coordinator(0).stats().negotiation_bytes - before;
}

TEST(Negotiation, AKnownTensorCostsAboutABit) {
  Cluster cluster({0, 1}, {});
  EXPECT_GT(bytes_to_negotiate(cluster, 1000), 10000);
  EXPECT_LT(bytes_to_negotiate(cluster, 1000), 300);
}

TEST(Negotiation, ASmallTensorRidesInOneVoteOrInThoseOfRanksThatComeApart) {
  Cluster cluster({0, 1, 2}, {});
  const Stats& stats = cluster.coordinator(0).stats();
  for (int step = 0; step < 3; ++step) {
    const std::uint64_t votes = stats.negotiation_rounds;
    std::vector<OperationPtr> operations;
    for (const int rank : {0, 1, 2}) {
      operations.push_back(
          cluster.submit(rank, make_allreduce(counting({4}, rank + step), {.name = "w"})));
      if (step == 1) cluster.run_for(10ms);
    }
    wait(cluster, operations);
    EXPECT_EQ(operations[0]->result.values<std::int32_t>()[1], 303 + 300 * step);
    EXPECT_EQ(stats.negotiation_rounds - votes, step == 1 ? 3 : 1);
  }
  EXPECT_EQ(stats.slices, 0);
}

TEST(Negotiation, MoreNamesThanTheCacheHoldsStillAgree) {
  Cluster cluster({0, 1}, {});
  constexpr int kNames = TensorCache::kCapacity + 500;
  const std::uint64_t first = bytes_to_negotiate(cluster, kNames);
  EXPECT_LT(bytes_to_negotiate(cluster, kNames), first / 10);
}

TEST(Negotiation, ALateRankWakesAHundredOthersInLogarithmicTime) {
  std::vector<int> hosts(100);
  std::iota(hosts.begin(), hosts.end(), 0);
  Cluster cluster(hosts, {});
  std::vector<OperationPtr> operations;
  for (int rank = 1; rank < 100; ++rank) operations.push_back(cluster.submit(rank, make_barrier()));
  cluster.run_for(20ms);
  EXPECT_FALSE(operations[0]->done());
  const TimePoint start = cluster.now();
  operations.push_back(cluster.submit(0, make_barrier()));
  wait(cluster, operations);
  EXPECT_LT(cluster.now() - start, 2 * 7 * 600us);  // a hop takes up to about 600 simulated us
}

TEST(Negotiation, AMismatchAfterGoodStepsShowsEachVersionAndTheNextOperationWorks) {
  Cluster cluster({0, 1, 2}, {});
  for (int step = 0; step < 3; ++step) wait(cluster, sum_everywhere(cluster, "w", {2, 3}));
  for (const OperationPtr& operation :
       {sum(cluster, 0, "w", {2, 3}), sum(cluster, 1, "w", {3, 2}), sum(cluster, 2, "w", {2, 3})}) {
    expect_error<MismatchError>(
        cluster, operation,
        AllOf(HasSubstr("'w'"), HasSubstr("ranks 0, 2: allreduce of int32 [2, 3]"),
              HasSubstr("rank 1: allreduce of int32 [3, 2]")));
  }
  const auto next = sum_everywhere(cluster, "w", {2, 3});
  wait(cluster, next);
  EXPECT_EQ(next[1]->result.values<std::int32_t>()[5], 315);
}

TEST(Negotiation, DamagedBallotsAreErrors) {
  Ballot ballot;
  ballot.ready = {{1, 5}};
  ballot.joined = RankSet::only(2);
  ballot.announcements["w"] = {
      3, {{{.kind = OpKind::kAlltoall, .shape = {6}, .splits = {1, 2, 3}}, RankSet::all(2)}}};
  WireWriter writer;
  ballot.write(writer);
  std::mt19937 random(1);
  int refused = 0;
  for (int attempt = 0; attempt < 20000; ++attempt) {
    std::vector<std::byte> bytes(writer.bytes().begin(), writer.bytes().end());
    bytes[random() % bytes.size()] = static_cast<std::byte>(random());
    WireReader reader(bytes);
    try {
      EXPECT_LE(Ballot::read(reader, 3).joined.count(), 3);
    } catch (const TransportError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
}

TEST(Stall, KnownTensorsThatCrossAreNamedInAWarningThenAnError) {
  Cluster cluster({0, 1}, kImpatient);
  for (const char* name : {"a", "b"}) wait(cluster, sum_everywhere(cluster, name, {4}));
  const auto both = AllOf(HasSubstr("'a' is ready on rank 0 and missing on rank 1"),
                          HasSubstr("'b' is ready on rank 1 and missing on rank 0"));
  const std::vector<OperationPtr> operations = {sum(cluster, 0, "a"), sum(cluster, 1, "b")};
  cluster.run_for(900ms);
  EXPECT_EQ(cluster.log(0), "");
  cluster.run_for(300ms);
  EXPECT_THAT(cluster.log(0), both);
  for (const OperationPtr& operation : operations)
    expect_error<TimeoutError>(cluster, operation, both);
  expect_error<TimeoutError>(cluster, sum(cluster, 0, "later"), both);
}

TEST(Stall, ARankThatIsMerelySlowCausesNoError) {
  Cluster cluster({0, 1}, kImpatient);
  const OperationPtr early = sum(cluster, 0, "w");
  cluster.run_for(2900ms);
  wait(cluster, {sum(cluster, 1, "w"), early});
  EXPECT_EQ(early->result.values<std::int32_t>()[1], 102);
}

TEST(Stall, ARankStoppedInMidTransferIsNamedOnEveryOther) {
  for (const int stopped : {0, 3}) {
    Cluster cluster({0, 0, 1, 1, 2}, kImpatient);
    const auto operations = sum_everywhere(cluster, "w", {200000});
    ASSERT_TRUE(cluster.run_until([&] { return cluster.coordinator(0).stats().slices > 3; }));
    cluster.stop(stopped);
    for (int rank = 0; rank < cluster.size(); ++rank) {
      if (rank == stopped) continue;
      expect_error<TimeoutError>(cluster, operations[rank],
                                 AllOf(HasSubstr("no answer from rank " + std::to_string(stopped)),
                                       HasSubstr("'w' is in transfer")));
    }
  }
}

TEST(Failure, TransfersKeepAnOwnedTensorAliveAndNeverTouchOneWithNoOwner) {
  Cluster cluster({0, 1}, kImpatient);
  TensorView owned = counting({200000});
  const std::weak_ptr<void> watch = owned.owner;
  std::vector<std::int32_t> borrowed(200000, 1);
  const std::vector<OperationPtr> operations = {
      cluster.submit(0, make_allreduce(owned, {.out = owned})),
      cluster.submit(1, make_allreduce(view(borrowed), {.out = view(borrowed)}))};
  owned = {};
  ASSERT_TRUE(cluster.run_until([&] { return cluster.coordinator(0).stats().slices > 3; }));
  cluster.coordinator(1).fail(std::make_exception_ptr(PeerError("a test")));
  std::fill(borrowed.begin(), borrowed.end(), -7);
  expect_error<PeerError>(cluster, operations[0], HasSubstr("rank 1 failed: a test"));
  cluster.run_for(10ms);
  EXPECT_FALSE(watch.expired());
  EXPECT_EQ(std::count(borrowed.begin(), borrowed.end(), -7), borrowed.size());
}

TEST(Leaving, IsAFaultOnlyForOperationsThatNeedTheRank) {
  Cluster cluster({0, 1, 2}, kImpatient);
  const OperationPtr parting = sum(cluster, 2, "last");
  const OperationPtr doomed = sum(cluster, 0, "w");
  cluster.coordinator(2).leave();
  expect_error<PeerError>(cluster, doomed, HasSubstr("'w' needs rank 2"));
  expect_error<PeerError>(cluster, cluster.join(1), HasSubstr("join needs rank 2"));
  wait(cluster, {sum(cluster, 0, "last"), sum(cluster, 1, "last"), parting});

  cluster.coordinator(1).leave();
  cluster.run_for(10s);
  EXPECT_EQ(cluster.log(1), "");
  cluster.stop(0);
  ASSERT_TRUE(cluster.run_until([&] { return bool(cluster.coordinator(1).failure()); }));
  EXPECT_THAT(cluster.log(1), HasSubstr("no answer from rank 0"));
}

TEST(Join, OutlastsTheTimeoutWhileTheOthersTrainButCannotStandInForARoot) {
  Cluster cluster({0, 1}, kImpatient);
  const auto early = cluster.join(0);
  for (int step = 0; step < 8; ++step) {
    wait(cluster, sum(cluster, 1, "w"));
    cluster.run_for(800ms);
  }
  expect_error<PeerError>(cluster, cluster.submit(1, make_broadcast(counting({2}), 0, 2, {})),
                          HasSubstr("after rank 0 called join"));
  const ReduceOptions scaled_product{.op = ReduceOp::kProduct, .prescale = 2};
  expect_error<PeerError>(
      cluster, cluster.submit(1, make_allreduce(allocate(DType::kFloat32, {0}), scaled_product)),
      HasSubstr("after rank 0 called join"));
  wait(cluster, cluster.join(1));
  wait(cluster, early);
  EXPECT_THAT(early->received_splits, testing::ElementsAre(1));
  EXPECT_EQ(cluster.log(0), "");
}

}  // namespace
}  // namespace gradwire::test

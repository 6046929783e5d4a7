// What the store promises about order, memory and faults, on ranks whose timing the test decides.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "test/runtime/store/store_cluster.hpp"

namespace gradwire::store {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Values = std::vector<float>;

constexpr StoreOptions kAsync{StoreMode::kAsync};

TEST(StoreService, PushesAreSummedInTheOrderOfTheirRanks) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    StoreCluster cluster(3, seed);
    const KeyInfo& w = cluster.add_key("w", {1});
    const Values gradients{1e8F, -1e8F, 1};
    for (const int turn : {2, 1, 0}) {
      const int rank = (turn + static_cast<int>(seed)) % 3;
      cluster.push(rank, w, {gradients[rank]});
      cluster.tick();
    }
    const Pending pull = cluster.pull(1, w);
    cluster.settle();
    EXPECT_THAT(result_of(pull), ElementsAre(1));
  }
}

TEST(StoreService, AStagedGradientCountsOnlyOnceItIsPushed) {
  StoreCluster cluster(2, 0);
  const KeyInfo& w = cluster.add_key("w", {2});
  cluster.submit(0, cluster.whole(w, Verb::kStage, {100, 200}));
  cluster.submit(0, cluster.whole(w, Verb::kStage, {1, 2}));
  cluster.push(1, w, {10, 20});
  const Pending pull = cluster.pull(1, w);
  cluster.settle();
  const Pending waiting = cluster.submit(0, number_transfer(w, Verb::kWaiting));
  cluster.settle();
  EXPECT_FALSE(pull->done());
  EXPECT_THAT(waiting->result.values<double>(), ElementsAre(1, 0));
  cluster.submit(0, whole_transfer(w, Verb::kPush, {}, {.kind = PushKind::kStaged}, 0));
  cluster.settle();
  EXPECT_THAT(result_of(pull), ElementsAre(11, 22));
}

TEST(StoreService, APreviewSumsPushesAndPreviewsAndUpdatesNothing) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    StoreCluster cluster(3, seed);
    cluster.set_optimizer({.kind = OptimizerKind::kSgd, .lr = 1});
    const KeyInfo& w = cluster.add_key("w", {2});
    const Pending first = cluster.submit(0, cluster.whole(w, Verb::kPreview, {1, 2}));
    cluster.push(1, w, {10, 20});
    cluster.settle();
    cluster[0].investigate();
    cluster.settle();
    EXPECT_EQ(cluster[0].describe_wait(),
              "the store's preview of 'w' waits for a push from rank 2");
    const Pending second = cluster.submit(2, cluster.whole(w, Verb::kPreview, {100, 200}));
    const Pending before = cluster.pull(2, w);
    cluster.settle();
    EXPECT_THAT(result_of(first), ElementsAre(111, 222));
    EXPECT_THAT(result_of(second), ElementsAre(111, 222));
    EXPECT_THAT(result_of(before), Each(0));

    cluster.push(0, w, {1, 2});
    cluster.submit(
        2, cluster.whole(w, Verb::kPush, {3, 4}, {.kind = PushKind::kSum, .keep_sum = true}));
    const Pending after = cluster.pull(1, w);
    const Pending sum = cluster.submit(0, cluster.whole(w, Verb::kSum, {}));
    cluster.settle();
    EXPECT_THAT(result_of(after), ElementsAre(-3, -4));
    EXPECT_THAT(result_of(sum), ElementsAre(3, 4));
  }
}

TEST(StoreService, AnOverwriteWaitsForTheNextUpdateAndTheLowestRankWins) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    StoreCluster cluster(2, seed);
    cluster.set_optimizer({.kind = OptimizerKind::kSgd, .lr = 1});
    const KeyInfo& w = cluster.add_key("w", {2});
    cluster.push(0, w, {1, 2});
    cluster.submit(0, cluster.whole(w, Verb::kOverwrite, {10, 20}));
    cluster.push(0, w, {1, 2});
    cluster.settle();
    cluster.push(1, w, {1, 2});
    cluster.settle();
    const Pending late = cluster.pull(1, w);
    cluster.submit(1, cluster.whole(w, Verb::kOverwrite, {70, 80}));
    cluster.push(1, w, {0, 0});
    const Pending next = cluster.pull(1, w);
    cluster.settle();
    EXPECT_THAT(result_of(late), ElementsAre(-2, -4));
    EXPECT_THAT(result_of(next), ElementsAre(9, 18));
  }
}

TEST(StoreService, AnUrgentKeyOvertakesALargeOneInBothDirections) {
  StoreCluster cluster(2, 0, {}, {.pace = {.window_bytes = 128 << 10}});
  const KeyInfo& large = cluster.add_key("large", {1 << 21});
  const KeyInfo& urgent = cluster.add_key("urgent", {4096});
  std::vector<Pending> slow;
  std::vector<Pending> fast;
  for (const int rank : {0, 1}) {
    slow.push_back(cluster.submit(rank, cluster.whole(large, Verb::kPushPull, Values(1 << 21))));
  }
  while (cluster.bytes_sent(0) < (1 << 20)) cluster.tick();
  for (const int rank : {0, 1}) {
    fast.push_back(cluster.submit(
        rank, cluster.whole(urgent, Verb::kPushPull, Values(4096, 1), {.priority = 1})));
  }
  while (!fast[0]->done() || !fast[1]->done()) cluster.tick();
  EXPECT_LT(cluster.bytes_sent(0), 2 << 20) << "of 8 MiB";
  EXPECT_FALSE(slow[0]->done());
  EXPECT_THAT(result_of(fast[1]), Each(2));
}

TEST(StoreService, AWorkerFarAheadIsHeldBackAndNamesWhomItWaitsFor) {
  StoreCluster cluster(2, 0);
  constexpr std::int64_t kElements = 1 << 20;
  const KeyInfo& w = cluster.add_key("w", {kElements});
  const Transfer push = cluster.whole(w, Verb::kPush, Values(kElements, 1));
  const auto push_again = [&](int rank) {
    Transfer again = push;
    again.completion = std::make_shared<Completion>();
    return cluster.submit(rank, std::move(again));
  };
  std::vector<Pending> pushes(20);
  for (Pending& pending : pushes) pending = push_again(0);
  cluster.settle();
  EXPECT_TRUE(pushes[kFreePushesAhead]->done());
  EXPECT_FALSE(pushes[kFreePushesAhead + kRunAheadBytes / (4 * kElements)]->done());

  cluster[0].investigate();
  cluster.settle();
  EXPECT_EQ(cluster[0].describe_wait(), "the store's push of 'w' waits for a push from rank 1");
  for (std::size_t i = 0; i < pushes.size(); ++i) push_again(1);
  cluster.settle();
  EXPECT_TRUE(pushes.back()->done());
}

TEST(StoreService, AnOpenRoundIsAWaitOnlyOnceSomebodyPulls) {
  StoreCluster cluster(3, 0);
  const KeyInfo& w = cluster.add_key("w", {1});
  cluster.push(1, w, {1});
  cluster.push(0, w, {1});
  cluster.settle();
  for (const int rank : {0, 1, 2}) EXPECT_FALSE(cluster[rank].waiting_since());

  cluster.pull(1, w);
  cluster[1].investigate();
  cluster.settle();
  EXPECT_TRUE(cluster[1].waiting_since());
  EXPECT_EQ(cluster[1].describe_wait(), "the store's pull of 'w' waits for a push from rank 2");

  cluster.stop(0);
  cluster.run_for(std::chrono::seconds(1));
  cluster[1].investigate();
  cluster.settle();
  EXPECT_THAT(cluster[1].describe_wait(), HasSubstr("no answer comes from rank 0"));
}

TEST(StoreService, ABusyKeyDoesNotHideAStuckOne) {
  StoreCluster cluster(2, 0);
  const KeyInfo& stuck = cluster.add_key("stuck", {1});
  const KeyInfo& busy = cluster.add_key("busy", {1});
  cluster.push(0, stuck, {1});
  cluster.pull(0, stuck);
  cluster.settle();
  const TimePoint stalled = cluster.now(0);
  for (const int rank : {0, 1}) cluster.push(rank, busy, {1});
  const Pending pull = cluster.pull(0, busy);
  cluster.settle();
  EXPECT_THAT(result_of(pull), ElementsAre(2));
  EXPECT_LE(cluster[0].waiting_since().value(), stalled);
}

TEST(StoreService, ARoundThatNeedsALostWorkerFailsAndChangesNothing) {
  StoreCluster cluster(3, 0);
  const KeyInfo& w = cluster.add_key("w", {5000});
  for (const int rank : {0, 1, 2}) cluster.push(rank, w, Values(5000, 1));
  cluster[2].leave();
  const Pending first = cluster.pull(0, w);
  cluster.push(0, w, Values(5000, 7));
  const Pending second = cluster.pull(0, w);
  const Pending third = cluster.pull(0, w);
  cluster.settle();
  EXPECT_THAT(result_of(first), Each(3));
  EXPECT_THAT([&] { result_of(second); },
              ThrowsMessage<PeerError>(AllOf(HasSubstr("'w'"), HasSubstr("rank 2"))));
  EXPECT_THAT(result_of(third), Each(3));
}

TEST(StoreService, AnAsyncPushIsAppliedAloneAndSchedulesCountPushesPerWorker) {
  StoreCluster cluster(2, 0, kAsync);
  cluster.set_optimizer(
      {.lr = 1,
       .schedule = {.kind = ScheduleKind::kExponential, .decay_steps = 1, .decay_rate = 0.5}});
  const KeyInfo& w = cluster.add_key("w", {1});
  for (int i = 0; i < 5; ++i) cluster.push(1, w, {-1});
  const Pending pull = cluster.pull(1, w);
  cluster.settle();
  EXPECT_THAT(result_of(pull), ElementsAre(1 + 1 + 0.5 + 0.5 + 0.25));
}

TEST(StoreService, AStalePullWaitsForTheSlowestWorkerUnlessItHasClosed) {
  StoreCluster cluster(3, 0, {StoreMode::kAsync, 1});
  cluster.set_optimizer({.lr = 1});
  const KeyInfo& w = cluster.add_key("w", {1});
  cluster.push(0, w, {-1});
  const Pending one_ahead = cluster.pull(0, w);
  cluster.push(0, w, {-1});
  const Pending two_ahead = cluster.pull(0, w);
  cluster.settle();
  cluster.push(1, w, {-10});
  cluster.settle();
  EXPECT_THAT(result_of(one_ahead), ElementsAre(1));
  EXPECT_FALSE(two_ahead->done());
  cluster[2].worker().leave(WorkerState::kClosed);
  cluster.settle();
  EXPECT_THAT(result_of(two_ahead), ElementsAre(12));

  cluster[1].leave();
  cluster.push(0, w, {-1});
  const Pending hopeless = cluster.pull(0, w);
  cluster.settle();
  EXPECT_THAT([&] { result_of(hopeless); }, ThrowsMessage<PeerError>(HasSubstr("rank 1")));
}

TEST(StoreService, TheNormSpansShardsAndCallsThatDifferChangeNothing) {
  for (unsigned seed = 0; seed < 50; ++seed) {
    StoreCluster cluster(2, seed);
    cluster.set_optimizer({.lr = 1, .rescale_grad = 0.5, .clip_norm = 1});
    const KeyInfo& a = cluster.add_key("a", {1});
    const KeyInfo& b = cluster.add_key("b", {1});
    const auto push_both = [&](int rank) {
      cluster[rank].submit(
          {cluster.whole(a, Verb::kPush, {3}), cluster.whole(b, Verb::kPush, {4})});
    };
    push_both(0);
    cluster.push(1, a, {3});
    cluster.push(1, b, {4});
    const std::array refused{cluster.pull(0, a), cluster.pull(0, b), cluster.pull(1, a),
                             cluster.pull(1, b)};
    push_both(0);
    push_both(1);
    const std::array clipped{cluster.pull(0, a), cluster.pull(1, b)};
    cluster.settle();
    for (const Pending& pull : refused) EXPECT_THROW(result_of(pull), MismatchError);
    EXPECT_THAT(result_of(clipped[0]), ElementsAre(FloatNear(-3 / 5.0F, 1e-6)));
    EXPECT_THAT(result_of(clipped[1]), ElementsAre(FloatNear(-4 / 5.0F, 1e-6)));
  }
}

TEST(StoreService, OnlyTheRequestedRowsTravel) {
  StoreCluster cluster(2, 0);
  const KeyInfo& table = cluster.add_key("table", {100000, 64}, true);
  std::vector<std::int64_t> ids(1000);
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<std::int64_t>(i % 500);
  const Pending pull =
      cluster.submit(0, row_pull_transfer(table, view(ids), {}, cluster.fragment_bytes()).second);
  cluster.settle();
  EXPECT_EQ(result_of(pull).size(), 500 * 64);
  EXPECT_NEAR(cluster.bytes_sent(1), 250 * 256, 500) << "half of the lowest rows";
}

TEST(StoreService, TablesThatArePulledTogetherArriveOneAfterTheOther) {
  StoreCluster cluster(2, test::LinkModel{125e6, std::chrono::microseconds(100)});
  std::vector<std::int64_t> ids(2000);
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<const KeyInfo*> tables;
  tables.reserve(8);
  for (int key = 0; key < 8; ++key) tables.push_back(&cluster.add_key(key, {2000, 64}, true));
  std::vector<Pending> pulls;
  pulls.reserve(8);
  for (const KeyInfo* table : tables) {
    pulls.push_back(cluster.submit(
        0, row_pull_transfer(*table, view(ids), {}, cluster.fragment_bytes()).second));
  }
  ASSERT_TRUE(cluster.run_until([&] { return pulls.front()->done(); }));
  EXPECT_LT(cluster.bytes_sent(1), 5 * 1000 * 256);
}

TEST(StoreService, ADamagedRequestIsAnErrorAndNeverAnAccessOutOfBounds) {
  const Values values(40, 1);
  const ConstBytes payload = std::as_bytes(std::span(values));
  const Request requests[] = {
      {.verb = Verb::kPushPull, .key = 0, .count = 40, .payload = payload},
      {.key = 1, .sparse = true, .rows = {1, 8}, .payload = payload.first(16)},
      {.verb = Verb::kPull, .key = 0, .sparse = true, .rows = {0, 7}}};
  std::mt19937 random(0);
  int refused = 0;
  for (unsigned seed = 0; seed < 3000; ++seed) {
    StoreCluster cluster(1, seed);
    cluster.add_key("dense", {8, 5});
    cluster.add_key("table", {9, 2}, true);
    const Request& request = requests[seed % 3];
    WireWriter writer;
    write_request(writer, request);
    if (writes(request.verb)) begin_payload(writer, request.payload.size());
    const std::size_t header_bytes = writer.bytes().size();
    writer.raw(request.payload);
    std::vector<std::byte> message = writer.take();
    const bool damaged = seed >= 3;
    if (damaged) message[random() % header_bytes] = static_cast<std::byte>(random() >> seed % 32);
    try {
      cluster[0].on_message(0, message);
      cluster[0].step();
    } catch (const Error&) {
      ASSERT_TRUE(damaged);
      ++refused;
    }
  }
  EXPECT_GT(refused, 500);
}

}  // namespace
}  // namespace gradwire::store

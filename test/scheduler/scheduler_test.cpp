#include <gmock/gmock.h>

#include <random>

#include "scheduler/slice_order.hpp"
#include "scheduler/window.hpp"

namespace gradwire {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;

constexpr SliceLimits kLimits{.slice_bytes = 128, .fusion_bytes = 128};
constexpr FusionKey kFloats{1};
constexpr FusionKey kInts{2};

TEST(SliceQueue, AnUrgentOperationOvertakesOneUnderWayUnlessThePolicyIsFifo) {
  for (const Policy policy : {Policy::kPriority, Policy::kFifo}) {
    SliceQueue queue(policy);
    queue.push({.id = 1, .priority = -5, .units = 300});
    EXPECT_THAT(queue.pop(kLimits).segments, ElementsAre(Segment{1, 0, 128}));
    queue.push({.id = 2, .priority = 0, .units = 10});
    std::vector<OperationId> order;
    while (!queue.empty()) order.push_back(queue.pop(kLimits).segments.at(0).operation);
    const std::vector<OperationId> overtaking = {2, 1, 1};
    const std::vector<OperationId> in_turn = {1, 1, 2};
    EXPECT_EQ(order, policy == Policy::kFifo ? in_turn : overtaking);
  }
}

TEST(SliceQueue, FusesWholeSmallOperationsOfOneKind) {
  SliceQueue queue(Policy::kPriority);
  queue.push({.id = 1, .units = 50, .fusion_key = kFloats});
  queue.push({.id = 2, .units = 10, .fusion_key = kInts});
  queue.push({.id = 3, .units = 100, .fusion_key = kFloats});
  queue.push({.id = 4, .units = 60, .fusion_key = kFloats});
  const Slice slice = queue.pop(kLimits);
  EXPECT_THAT(slice.segments, ElementsAre(Segment{1, 0, 50}, Segment{4, 0, 60}));
  EXPECT_EQ(slice.bytes, 110);
}

TEST(SliceQueue, FusionCanBeTurnedOff) {
  SliceQueue queue(Policy::kPriority);
  queue.push({.id = 1, .units = 0, .fusion_key = kFloats});
  queue.push({.id = 2, .units = 1, .fusion_key = kFloats});
  EXPECT_THAT(queue.pop({.slice_bytes = 128}).segments, ElementsAre(Segment{1, 0, 0}));
}

TEST(SliceQueue, ALowPriorityEndsDespiteAnEndlessStreamOfHighOnes) {
  SliceQueue queue(Policy::kPriority);
  queue.push({.id = 0, .priority = INT32_MIN, .units = 256});
  std::uint64_t served = 0;
  for (OperationId id = 1; id <= 2 * SliceQueue::kOldestEvery; ++id) {
    queue.push({.id = id, .priority = INT32_MAX, .units = 128});
    const Segment segment = queue.pop(kLimits).segments.at(0);
    if (segment.operation == 0) served += segment.units;
  }
  EXPECT_EQ(served, 256);
}

TEST(SliceQueue, SumsGoInTurnThenTheNormThenTheResultsByPriority) {
  SliceQueue queue(Policy::kPriority);
  const auto push = [&](OperationId id, int priority, Stage stage) {
    queue.push({.id = id, .priority = priority, .units = 100, .stage = stage, .fusion_key = kInts});
  };
  push(5, 1, Stage::kResults);
  push(1, 1, Stage::kSums);
  push(3, 0, Stage::kNorm);
  push(4, 3, Stage::kResults);
  push(2, 3, Stage::kSums);
  push(0, 4, Stage::kNone);
  push(6, 0, Stage::kNone);
  std::vector<OperationId> order;
  while (!queue.empty()) order.push_back(queue.pop(kLimits).segments.at(0).operation);
  EXPECT_THAT(order, ElementsAre(0, 1, 2, 3, 4, 5, 6));
}

TEST(SliceQueue, FusesOnlyWithinAStageAndCutsOnlyAtTheGrain) {
  SliceQueue queue(Policy::kPriority);
  queue.push({.id = 1, .units = 10, .stage = Stage::kSums, .fusion_key = kFloats});
  queue.push({.id = 1, .units = 10, .stage = Stage::kResults, .fusion_key = kFloats});
  queue.push({.id = 2, .units = 20, .stage = Stage::kSums, .fusion_key = kFloats});
  queue.push({.id = 3, .units = 400, .grain = 192});
  EXPECT_THAT(queue.pop(kLimits).segments, ElementsAre(Segment{1, 0, 10}, Segment{2, 0, 20}));
  EXPECT_EQ(queue.pop(kLimits).stage, Stage::kResults);
  EXPECT_THAT(queue.pop(kLimits).segments, ElementsAre(Segment{3, 0, 192}));
}

TEST(SliceQueue, OffsetsPassFourGiB) {
  SliceQueue queue(Policy::kPriority);
  queue.push({.id = 1, .units = (1ULL << 32) + 5});
  queue.pop({.slice_bytes = 1ULL << 32});
  EXPECT_THAT(queue.pop(kLimits).segments, ElementsAre(Segment{1, 1ULL << 32, 5}));
}

TEST(SliceOrder, RanksThatRunAtDifferentSpeedsIssueTheSameSlices) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::vector<SliceOrder> ranks(3, SliceOrder(Policy::kPriority));
    std::vector<std::vector<Slice>> issued(ranks.size());
    const auto run = [&](std::size_t rank, std::uint64_t most) {
      for (; most > 0 && ranks[rank].ready(); --most) issued[rank].push_back(ranks[rank].pop());
    };
    for (OperationId id = 0; id < 40; ++id) {
      std::uint64_t position = 0;
      for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
        run(rank, random() % 4);
        position = std::max(position, ranks[rank].promise(random() % 4));
        run(rank, random() % 6);
      }
      const QueuedOperation operation{.id = id,
                                      .priority = static_cast<int>(random() % 5),
                                      .units = random() % (id % 2 == 0 ? 40 : 1500),
                                      .fusion_key = kFloats};
      const SliceLimits limits{.slice_bytes = 64 * (1 + random() % 3), .fusion_bytes = 128};
      for (SliceOrder& rank : ranks) rank.admit(position, {operation}, limits);
    }
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      run(rank, UINT64_MAX);
      EXPECT_TRUE(ranks[rank].empty());
      ASSERT_EQ(issued[rank], issued[0]) << "seed " << seed;
    }
  }
}

constexpr JobShape kPair{.ranks = 2, .hosts = 2};

struct Sender {
  Window window{kPair};
  Flow flow{window, kPair, {}};
  TimePoint now;

  /// One slice, which has waited behind a full window.
  void transfer(std::size_t bytes, Duration time) {
    flow.on_start(now, bytes);
    now += time;
    flow.on_finish(now, {.bytes = bytes, .link_bytes = bytes, .began = now - 1s});
  }
  void stream(double bytes_per_second) {
    for (const TimePoint end = now + 2s; now < end;) {
      transfer(flow.slice_bytes(), from_seconds(flow.slice_bytes() / bytes_per_second));
    }
  }
  double rate() { return window.pacer().link_rate(); }
};

TEST(Window, FollowsTheLinkUpAndDown) {
  Sender sender;
  sender.stream(5e9);
  EXPECT_NEAR(sender.rate(), 5e9, 5e7);
  EXPECT_EQ(sender.flow.nap(sender.flow.window_bytes()), 0ns);
  const std::size_t fast_window = sender.flow.window_bytes();
  sender.stream(12e6);
  EXPECT_NEAR(sender.rate(), 12e6, 12e4);
  EXPECT_LT(sender.flow.window_bytes() * 20, fast_window);
  EXPECT_GT(sender.flow.nap(sender.flow.window_bytes()), 100us);
}

TEST(Window, DoesNotTakeBytesThatWaitedForALateRankForAFastLink) {
  Sender sender;
  for (int round = 0; round < 40; ++round) {
    sender.window.pacer().on_announce(sender.now += 50ms);
    sender.now += 9ms;
    sender.transfer(1'200'000, 1ms);
  }
  EXPECT_NEAR(sender.rate(), 120e6, 12e5);
}

TEST(Window, DoesNotTakeALackOfWorkForASlowLink) {
  Sender sender;
  sender.stream(120e6);
  sender.flow.set_delay(50ms);
  for (int step = 0; step < 20; ++step) {
    sender.flow.on_start(sender.now, 600'000);
    sender.flow.on_finish(sender.now + 55ms, {600'000, 600'000, 1, false, sender.now});
    sender.now += 1s;
  }
  EXPECT_NEAR(sender.rate(), 120e6, 12e5);
}

TEST(Window, WidensOnlyWhilePausesLetTheLinkRunDry) {
  Sender sender;
  sender.stream(120e6);
  const std::size_t calm_window = sender.flow.window_bytes();
  for (const Duration pause : {Duration(8ms), Duration(10s)}) {
    sender.transfer(sender.flow.slice_bytes(), pause);
    const double window_seconds = static_cast<double>(sender.flow.window_bytes()) / 120e6;
    EXPECT_GT(window_seconds, 7.9e-3);
    EXPECT_LT(window_seconds, 16e-3);
  }
  sender.stream(120e6);
  EXPECT_NEAR(sender.flow.window_bytes(), calm_window, 1000);
}

TEST(Window, AvoidsHandshakesUnlessTheLinkIsFasterThanTcp) {
  Sender sender;
  sender.stream(1.2e9);
  EXPECT_LT(sender.flow.message_bytes(), 64 << 10);
  EXPECT_LE(sender.flow.window_bytes(), 1 << 20) << "the window should stay in the cache";
  sender.stream(12e9);
  EXPECT_GT(sender.flow.message_bytes(), 64 << 10);
}

TEST(Window, KeepsWhatTheUserFixed) {
  Sender sender;
  const Flow fixed(sender.window, kPair, {.slice_bytes = 40000, .window_bytes = 90000});
  sender.stream(5e9);
  EXPECT_EQ(fixed.slice_bytes(), 40000);
  EXPECT_EQ(fixed.window_bytes(), 90000);
}

TEST(Window, GoesToTheMostUrgentFlowsInEqualShares) {
  Window window(kPair);
  const Flow asking(window, kPair, {});
  {
    Flow other(window, kPair, {.window_bytes = 1000});
    other.demand(5, /*is_backlogged=*/true);
    EXPECT_THAT((std::array{asking.share(4), asking.share(5), asking.share(6)}),
                ElementsAre(0, 0.5, 1));
    other.on_start({}, 250);
    other.demand(5, /*is_backlogged=*/false);
    EXPECT_THAT((std::array{asking.share(4), asking.share(5)}), ElementsAre(0.75, 0.75));
  }
  EXPECT_EQ(asking.share(4), 1);
  EXPECT_TRUE(window.idle());
}

}  // namespace
}  // namespace gradwire

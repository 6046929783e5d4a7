// Sends and receives, on simulated ranks.

#include <gmock/gmock.h>

#include <map>

#include "runtime/lane/lane.hpp"
#include "test/runtime/ramps.hpp"
#include "test/support/cluster.hpp"
#include "test/support/seeds.hpp"

namespace gradwire::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Pending = std::shared_ptr<Completion>;

const Settings kImpatient{.stall_warning = 0s, .timeout = 2s};

std::vector<std::int32_t> wait(Cluster& cluster, const Pending& pending) {
  if (!cluster.run_until([&] { return pending->done(); })) throw std::logic_error("it never ends");
  if (pending->error()) std::rethrow_exception(pending->error());
  if (pending->sender < 0) return {};
  const auto values = pending->result.values<std::int32_t>();
  return {values.begin(), values.end()};
}

template <class Error, class Matcher>
void expect_error(Cluster& cluster, const Pending& pending, const Matcher& matcher) {
  EXPECT_THAT([&] { wait(cluster, pending); }, ThrowsMessage<Error>(matcher));
}

void run_random_sends(unsigned seed) {
  std::mt19937 random(seed);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  std::vector<int> host_ids(1 + below(4));
  for (int& id : host_ids) id = below(3);
  Settings settings = kImpatient;
  if (below(2) == 0)
    settings.pace = {.slice_bytes = 64 + below(3000), .window_bytes = 1 + below(9000)};
  Cluster cluster(host_ids, settings, seed);

  // The calls of all routes come in any order. Within one, the n-th at each end has the n-th size.
  struct Route {
    std::vector<int> sizes;
    std::vector<Pending> sends, receives;
  };
  using Key = std::tuple<int, int, int>;
  std::map<Key, Route> routes;
  std::vector<std::pair<Key, bool>> calls;
  for (int message = 0; message < 12; ++message) {
    const Key key{below(cluster.size()), below(cluster.size()), below(2)};
    routes[key].sizes.push_back(below(3) == 0 ? below(3) : below(9000));
    for (const bool sends : {true, false}) calls.emplace_back(key, sends);
  }
  std::ranges::shuffle(calls, random);
  const auto first_value = [](const Key& key, std::size_t index) {
    return (std::get<0>(key) * 100 + std::get<2>(key) * 50 + static_cast<int>(index)) * 10000;
  };
  for (const auto& [key, sends] : calls) {
    const auto [from, to, tag] = key;
    Route& route = routes[key];
    const std::size_t index = (sends ? route.sends : route.receives).size();
    if (sends) {
      route.sends.push_back(cluster.send(from, ramp(route.sizes[index], first_value(key, index)),
                                         to, {tag, below(3)}));
    } else {
      route.receives.push_back(cluster.recv(to, ramp(route.sizes[index], -1), from, tag));
    }
    for (int ticks = below(4); ticks > 0; --ticks) cluster.tick();
  }
  for (int rank = 0; rank < cluster.size(); ++rank)
    cluster.run(rank, [&] { cluster.coordinator(rank).leave(); });

  for (const auto& [key, route] : routes) {
    for (std::size_t index = 0; index < route.sizes.size(); ++index) {
      wait(cluster, route.sends[index]);
      std::vector<std::int32_t> expected(route.sizes[index]);
      std::iota(expected.begin(), expected.end(), first_value(key, index));
      ASSERT_EQ(wait(cluster, route.receives[index]), expected);
    }
  }
  for (int rank = 0; rank < cluster.size(); ++rank) {
    ASSERT_TRUE(cluster.run_until([&] { return cluster.coordinator(rank).finished(); }, 1s));
  }
}

TEST(PointToPointSimulation, TheNthSendOfATagMeetsItsNthRecvEvenAfterShutdownHasBegun) {
  for_each_seed(250, run_random_sends);
}

TEST(PointToPoint, ValuesMoveOnlyOnceTheReceiverIsReadyAndNeedNoOtherRank) {
  Cluster cluster({0, 1, 2}, kImpatient);
  cluster.stop(1);
  const Pending sent = cluster.send(0, ramp(100000, 0), 2);
  cluster.run_for(100ms);
  EXPECT_LT(cluster.coordinator(0).stats().bytes_sent, 1000);
  EXPECT_FALSE(sent->done());
  EXPECT_EQ(wait(cluster, cluster.recv(2, ramp(100000, -1), 0)).back(), 99999);
}

TEST(PointToPoint, ARecvFromAnyRankTakesOnlyItsTagAndTellsTheSender) {
  Cluster cluster({0, 1, 2}, kImpatient);
  const Pending early = cluster.recv(0, ramp(2, -1), std::nullopt, 7);
  cluster.send(1, ramp(2, 10), 0, {.tag = 8});
  cluster.run_for(10ms);
  cluster.send(2, ramp(2, 20), 0, {.tag = 7});
  EXPECT_THAT(wait(cluster, early), ElementsAre(20, 21));
  EXPECT_EQ(early->sender, 2);
  const Pending late = cluster.recv(0, ramp(2, -1), std::nullopt, 8);
  EXPECT_THAT(wait(cluster, late), ElementsAre(10, 11));
  EXPECT_EQ(late->sender, 1);
}

TEST(PointToPoint, ALaterRecvDoesNotOvertakeOneFromAnyRank) {
  Cluster cluster({0, 1}, kImpatient);
  const Pending first = cluster.recv(0, ramp(1, -1), std::nullopt, 7);
  const Pending second = cluster.recv(0, ramp(1, -1), 1, 7);
  cluster.run_for(10ms);
  for (const int value : {10, 20}) cluster.send(1, ramp(1, value), 0, {.tag = 7});
  EXPECT_THAT(wait(cluster, first), ElementsAre(10));
  EXPECT_THAT(wait(cluster, second), ElementsAre(20));
}

TEST(PointToPoint, AnUnmetRecvDoesNotHideThatItsRankHasLeft) {
  Cluster cluster({0, 1}, kImpatient);
  const Pending unmet = cluster.recv(0, ramp(1, -1), 1, 7);
  cluster.coordinator(0).leave();
  expect_error<PeerError>(cluster, cluster.submit(1, make_allreduce(ramp(1, 0), {.name = "w"})),
                          HasSubstr("'w' needs rank 0"));
  cluster.send(1, ramp(1, 5), 0, {.tag = 7});
  EXPECT_THAT(wait(cluster, unmet), ElementsAre(5));
}

TEST(PointToPoint, AnotherSizeOrTypeFailsBothEndsAndTheNextPairWorks) {
  Cluster cluster({0, 1}, kImpatient);
  for (const TensorView& room : {ramp(4, -1), allocate(DType::kFloat32, {3})}) {
    const Pending sent = cluster.send(0, ramp(3, 0), 1, {.tag = 5});
    expect_error<MismatchError>(
        cluster, cluster.recv(1, room, 0, 5),
        AllOf(HasSubstr("rank 1's recv from rank 0 with tag 5"), HasSubstr("has 3 of int32")));
    expect_error<MismatchError>(cluster, sent, HasSubstr("rank 0's send to rank 1 with tag 5"));
  }
  cluster.send(0, ramp(1, 9), 1, {.tag = 5});
  EXPECT_THAT(wait(cluster, cluster.recv(1, ramp(1, -1), 0, 5)), ElementsAre(9));
}

TEST(PointToPoint, WithNoOtherEndItFailsWhenThatRankLeavesOrElseAtTheTimeout) {
  Cluster cluster({0, 1, 2}, kImpatient);
  const Pending early = cluster.recv(0, ramp(1, 0), 1, 3);
  const Pending any = cluster.recv(0, ramp(1, 0), std::nullopt, 3);
  cluster.coordinator(1).leave();
  expect_error<PeerError>(cluster, early,
                          HasSubstr("rank 0's recv from rank 1 with tag 3 has no send"));
  expect_error<PeerError>(cluster, cluster.send(2, ramp(1, 0), 1), HasSubstr("has no recv"));
  EXPECT_FALSE(any->done());
  cluster.coordinator(2).leave();
  expect_error<PeerError>(cluster, any, HasSubstr("recv from any rank with tag 3"));

  Cluster busy({0, 1}, kImpatient);
  busy.send(1, ramp(1, 0), 0, {.tag = 4});
  expect_error<TimeoutError>(
      busy, busy.recv(0, ramp(1, 0), 1, 3),
      testing::AnyOf(HasSubstr("rank 0's recv from rank 1 with tag 3 waits for a send"),
                     HasSubstr("rank 1's send to rank 0 with tag 4 waits for a recv")));
}

TEST(GroupTimeout, TakesThePlaceOfTheJobsWhetherShorterOrLonger) {
  for (const Duration timeout : {Duration(500ms), Duration(5s)}) {
    Cluster cluster({0, 1}, kImpatient);
    cluster.coordinator(0).set_timeout(Coordinator::kJobChannel, timeout);
    const OperationPtr waiting = cluster.submit(0, make_allreduce(ramp(1, 0), {.name = "w"}));
    cluster.run_for(timeout - 10ms);
    EXPECT_FALSE(waiting->done());
    cluster.run_for(100ms);
    EXPECT_TRUE(waiting->done());
    expect_error<TimeoutError>(
        cluster, waiting, AllOf(HasSubstr("the group's timeout"), HasSubstr("missing on rank 1")));
  }
}

}  // namespace
}  // namespace gradwire::test

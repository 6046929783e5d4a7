// The window on modelled links that are long, slow, unequal or changing, and shared.

#include <gmock/gmock.h>

#include <cstring>

#include <numeric>

#include "runtime/lane/lane.hpp"
#include "test/runtime/store/store_cluster.hpp"

namespace gradwire::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using Completions = std::vector<std::shared_ptr<Completion>>;

constexpr double kGbit = 125e6;
constexpr std::size_t kMB = 1'000'000;
constexpr LinkModel kLong{kGbit, 50ms};
constexpr LinkModel kShort{kGbit, 100us};

/// Its bytes do not matter, so all share one buffer.
TensorView floats(std::size_t bytes) {
  static const TensorView memory = [] {
    TensorView zeros = allocate(DType::kFloat32, {32 * kMB});
    std::memset(zeros.data, 0, zeros.bytes());
    return zeros;
  }();
  TensorView tensor = memory;
  tensor.shape = {static_cast<std::int64_t>(bytes / sizeof(float))};
  return tensor;
}

Completions allreduce(Cluster& cluster, const std::string& name, std::size_t bytes,
                      int priority = 0) {
  Completions all(cluster.size());
  for (int rank = 0; rank < cluster.size(); ++rank) {
    all[rank] = cluster.submit(
        rank,
        make_allreduce(floats(bytes), {.name = name, .priority = priority, .out = floats(bytes)}));
  }
  return all;
}

Duration wait(Cluster& cluster, const Completions& all) {
  const TimePoint start = cluster.now();
  EXPECT_TRUE(cluster.run_until([&] { return std::ranges::all_of(all, &Completion::done); }, 60s));
  for (const auto& one : all) EXPECT_FALSE(one->error()) << message_of(one->error());
  return cluster.now() - start;
}

/// The share of `rate` at which the links carried an allreduce.
double efficiency(Cluster& cluster, std::size_t bytes, double rate) {
  const double hosts = cluster.coordinator(0).topology().hosts();
  const double least_seconds = 2 * (hosts - 1) / hosts * static_cast<double>(bytes) / rate;
  return least_seconds / to_seconds(wait(cluster, allreduce(cluster, "large", bytes)));
}

struct Job : Cluster {
  Job(const std::vector<int>& host_ids, const LinkModel& model)
      : Cluster(host_ids, {.shared_memory = false}, model) {
    network().drop_payloads();
  }
  void set_links(double rate, Duration latency) {
    for (int host = 0; host < size(); ++host) links().set_link(host, rate, latency);
  }
};

TEST(LongLink, FillsUpWithinTheFirstTensorAndStaysFull) {
  for (const std::vector<int>& host_ids : {std::vector{0, 1}, {0, 1, 2, 3}, {0, 0, 1}}) {
    Job job(host_ids, kLong);
    // Finding the rate takes about seven doublings, of up to two round trips each.
    EXPECT_GT(efficiency(job, 128 * kMB, kGbit), 0.3) << host_ids.size() << " ranks";
    for (int step = 0; step < 4; ++step) {
      EXPECT_GT(efficiency(job, 128 * kMB, kGbit), 0.8) << host_ids.size() << " ranks, " << step;
    }
  }
}

TEST(LongLink, IsFilledByABroadcastAnAllgatherAndASendToo) {
  constexpr std::size_t kBytes = 120 * kMB;
  const std::vector<std::function<Completions(Job&)>> kinds = {
      [](Job& job) {
        Completions all;
        for (const int rank : {0, 1, 2}) {
          all.push_back(
              job.submit(rank, make_broadcast(floats(kBytes), 0, 3, {.out = floats(kBytes)})));
        }
        return all;
      },
      [](Job& job) {
        Completions all;
        for (const int rank : {0, 1, 2})
          all.push_back(job.submit(rank, make_allgather(floats(kBytes / 2), {})));
        return all;
      },
      [](Job& job) {
        return Completions{job.send(0, floats(kBytes), 2), job.recv(2, floats(kBytes), 0)};
      }};
  for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
    Job job({0, 1, 2}, kLong);
    for (int step = 0; step < 2; ++step) wait(job, kinds[kind](job));
    EXPECT_LT(to_seconds(wait(job, kinds[kind](job))), kBytes / kGbit + 0.3) << "kind " << kind;
  }
}

TEST(LongLink, AKnownSmallTensorTakesOneHop) {
  for (const std::size_t ranks : {2, 4}) {
    Job job(own_hosts(ranks), kLong);
    wait(job, allreduce(job, "small", 64));
    EXPECT_LT(wait(job, allreduce(job, "small", 64)), 52ms);
  }
}

TEST(LongLink, WhatIsInFlightDoesNotQueueBeforeAnUrgentTensor) {
  Job job({0, 1}, kLong);
  for (int step = 0; step < 2; ++step) efficiency(job, 128 * kMB, kGbit);
  const Completions large = allreduce(job, "large", 128 * kMB);
  job.run_for(300ms);
  EXPECT_LT(wait(job, allreduce(job, "rides", 4096, 1)), 80ms);
  EXPECT_LT(wait(job, allreduce(job, "is sliced", 200'000, 1)), 200ms);
  EXPECT_FALSE(large[0]->done());
}

TEST(LongLink, VotesDoNotLeaveItIdle) {
  Job job({0, 1}, kLong);
  for (int step = 0; step < 2; ++step) efficiency(job, 128 * kMB, kGbit);
  const TimePoint start = job.now();
  Completions all;
  for (int layer = 0; layer < 100; ++layer) {
    std::ranges::copy(allreduce(job, std::to_string(layer), kMB, layer), std::back_inserter(all));
    job.run_for(4ms);
  }
  wait(job, all);
  EXPECT_LT(to_seconds(job.now() - start), 100 * kMB / kGbit + 0.2);
}

TEST(ChangingLink, IsFollowedInItsDelayAndItsRate) {
  Job job({0, 1}, kShort);
  const std::vector<std::pair<double, Duration>> changes = {
      {kGbit, 100us}, {kGbit, 50ms}, {kGbit / 10, 50ms}, {kGbit, 50ms}, {kGbit, 5ms}};
  for (const auto& [rate, latency] : changes) {
    SCOPED_TRACE(std::to_string(rate) + " B/s, " + std::to_string(to_seconds(latency)) + " s");
    job.set_links(rate, latency);
    const auto second = static_cast<std::size_t>(rate);
    for (int step = 0; step < 4; ++step) {
      efficiency(job, second, rate);
      job.run_for(300ms);
    }
    EXPECT_GT(efficiency(job, second, rate), 0.85);
    const Completions large = allreduce(job, "large", second);
    job.run_for(400ms);
    EXPECT_LT(wait(job, allreduce(job, "urgent", 64, 1)), latency * 3 / 2 + 8ms);
    wait(job, large);
  }
}

TEST(ChangingLink, AShorterDelayIsFoundEvenIfTheLinkNeverRests) {
  Job job({0, 1}, {kGbit / 10, 10ms});
  const Completions large = allreduce(job, "large", 128 * kMB);
  const Completions larger = allreduce(job, "next", 128 * kMB);
  job.run_for(2s);
  job.set_links(kGbit / 10, 1ms);
  job.run_for(15s);
  EXPECT_FALSE(larger[0]->done());
  EXPECT_LT(wait(job, allreduce(job, "urgent", 64, 1)), 8ms);
}

TEST(UnequalLinks, AreFilledAsFarAsTheSlowestAndFarthestAllows) {
  Job job({0, 1, 2}, kShort);
  job.links().set_link(1, kGbit / 4, 100us);
  job.links().set_link(2, kGbit, 40ms);
  for (int step = 0; step < 3; ++step) efficiency(job, 32 * kMB, kGbit / 4);
  EXPECT_GT(efficiency(job, 64 * kMB, kGbit / 4), 0.85);
  EXPECT_LT(job.coordinator(0).delay_to(1), 5ms);
  EXPECT_GT(job.coordinator(0).delay_to(2), 35ms);
}

TEST(SlowLink, IsNotFloodedInTheFirstStep) {
  Job job(own_hosts(4), {kGbit / 100, 100us});
  const Completions large = allreduce(job, "large", 3 * kMB);
  job.run_for(100ms);
  EXPECT_LT(wait(job, allreduce(job, "urgent", 4096, 1)), 250ms);
  EXPECT_LT(wait(job, allreduce(job, "urgent, and sliced", 8192, 1)), 400ms);
  EXPECT_FALSE(large[0]->done());
}

TEST(OneWindow, GivesTheLinkToTheMostUrgentOfACollectiveAStoreAndASend) {
  constexpr std::size_t kBytes = 20 * kMB;
  for (std::size_t urgent = 0; urgent < 3; ++urgent) {
    store::StoreCluster cluster(2, kShort);
    const store::KeyInfo& key = cluster.add_key("w", {kBytes / sizeof(float)});
    efficiency(cluster, 2 * kBytes, kGbit);
    const auto priority = [&](std::size_t kind) { return kind == urgent ? 1 : 0; };
    std::vector<Completions> kinds{allreduce(cluster, "w", kBytes, priority(0)), {}, {}};
    for (const int rank : {0, 1}) {
      kinds[1].push_back(cluster.submit(
          rank, whole_transfer(key, store::Verb::kPushPull, floats(kBytes),
                               {.priority = priority(1)}, cluster.fragment_bytes())));
      kinds[2].push_back(cluster.send(rank, floats(kBytes), 1 - rank, {.priority = priority(2)}));
      kinds[2].push_back(cluster.recv(rank, floats(kBytes), 1 - rank));
    }
    const double first = to_seconds(wait(cluster, kinds[urgent]));
    EXPECT_LT(first, 1.4 * kBytes / kGbit) << "kind " << urgent;
    // One depends on where in a window's cycle it comes.
    std::vector<double> small(9);
    for (double& time : small) time = to_seconds(wait(cluster, allreduce(cluster, "small", 64, 2)));
    std::ranges::sort(small);
    EXPECT_LT(small[4], 9e-3) << "the queues have added up";
    double all = std::accumulate(small.begin(), small.end(), first);
    for (const Completions& kind : kinds) all += to_seconds(wait(cluster, kind));
    EXPECT_LT(all, 1.05 * 3 * kBytes / kGbit) << "kind " << urgent;
  }
}

TEST(SignsOfLife, AStoppedRankIsNamedInTimeEvenInAnIdleJob) {
  Cluster cluster(own_hosts(4), {.peer_timeout = 1s});
  cluster.run_for(3s);
  cluster.stop(2);
  cluster.run_for(850ms);
  EXPECT_FALSE(cluster.coordinator(3).failure());
  cluster.run_for(160ms);
  for (const int rank : {0, 1, 3})
    EXPECT_THAT(cluster.log(rank), HasSubstr("rank 2 gave no sign of life for 1 s"));
}

TEST(SignsOfLife, NeitherAFullLinkNorAPauseOfAllNorAnEarlyEndIsALoss) {
  Cluster cluster({0, 1}, {.pace = {.window_bytes = 4 * kMB}, .peer_timeout = 500ms},
                  {kGbit / 100, 1ms});
  cluster.network().drop_payloads();
  wait(cluster, allreduce(cluster, "large", 4 * kMB));
  for (const int rank : {0, 1}) cluster.stop(rank);
  cluster.run_for(2s);
  for (const int rank : {0, 1}) cluster.stop(rank, 1h);
  cluster.run_for(1s);
  for (const int rank : {0, 1}) cluster.run(rank, [&] { cluster.coordinator(rank).leave(); });
  cluster.run_for(2s);
  for (const int rank : {0, 1}) EXPECT_EQ(cluster.log(rank), "");
}

}  // namespace
}  // namespace gradwire::test

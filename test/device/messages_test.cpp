// Sends and receives over NCCL, on simulated ranks with fake GPUs.

#include <random>

#include "gradwire/error.hpp"
#include "test/device/gpu_cluster.hpp"

namespace gradwire::test {
namespace {

using namespace std::chrono_literals;
using gpu::Queue;
using Pending = std::shared_ptr<Completion>;

void choose_route(GpuCluster& cluster) {
  ASSERT_TRUE(cluster.finish(cluster.sum_everywhere(1, {})));
}

TensorView transposed(TensorView flat, std::int64_t rows) {
  flat.shape = {rows, static_cast<std::int64_t>(flat.count()) / rows};
  flat.strides = {1, rows};
  return flat;
}

TEST(GpuMessages, GoByNcclWithNothingCrossingTheBusOrMpi) {
  GpuCluster cluster({0, 1}, impatient());
  choose_route(cluster);
  const TensorView sent = cluster.counting(1, 50'000);
  const TensorView out = cluster.counting(0, 50'000);
  EXPECT_NE(difference(cluster.trainer(0).read(out), cluster.trainer(1).read(sent)), "");
  const std::size_t copied = cluster.gpus().bytes_copied();
  const int issued = cluster.gpus().nccl().issued();
  ASSERT_TRUE(
      cluster.finish(std::array{cluster->send(1, sent, 0), cluster->recv(0, out, std::nullopt)}));
  EXPECT_EQ(cluster.gpus().bytes_copied(), copied);
  EXPECT_EQ(cluster.gpus().nccl().issued(), issued + 2);
  EXPECT_EQ(difference(cluster.trainer(0).read(out), cluster.trainer(1).read(sent)), "");
}

// The double hangs, as NCCL may, if two ranks cross their calls.
TEST(GpuMessages, InAnyOrderAndBesideCollectivesNeverDeadlock) {
  constexpr int kRanks = 3;
  for (unsigned seed = 0; seed < 25; ++seed) {
    GpuCluster cluster({0, 1, 2}, impatient(), seed);
    if (seed % 5 != 0) choose_route(cluster);  // otherwise it is chosen as they are submitted
    std::mt19937 random(seed);
    std::vector<std::function<Pending()>> calls;
    std::vector<std::tuple<int, TensorView, int, TensorView>> pairs;
    for (int tag = 0; tag < 12; ++tag) {
      const int from = static_cast<int>(random() % kRanks);
      const int to = static_cast<int>(random() % kRanks);
      const auto tensor = [&](int rank) {
        return transposed(
            cluster.counting(rank, 600 + 6 * tag, random() % 2 ? Queue::kWire : Queue::kOut),
            random() % 2 ? 1 : 6);
      };
      const auto& pair = pairs.emplace_back(from, tensor(from), to, tensor(to));
      calls.emplace_back([=, &cluster, sent = std::get<1>(pair)] {
        return cluster->send(from, sent, to, {.tag = tag});
      });
      calls.emplace_back(
          [=, &cluster, out = std::get<3>(pair)] { return cluster->recv(to, out, from, tag); });
    }
    for (int i = 0; i < 3 * kRanks; ++i) {
      calls.emplace_back([&cluster, rank = i % kRanks, name = std::to_string(i / kRanks)] {
        return cluster.sum(rank, cluster.counting(rank, 3000), {.name = name});
      });
    }
    std::ranges::shuffle(calls, random);
    std::vector<Pending> pending;
    for (const auto& call : calls) {
      pending.push_back(call());
      for (unsigned ticks = random() % 8; ticks > 0; --ticks) cluster->tick();
    }
    ASSERT_TRUE(cluster.finish(pending)) << "seed " << seed;
    for (const Pending& one : pending) ASSERT_FALSE(one->error()) << message_of(one->error());
    for (const auto& [from, sent, to, out] : pairs) {
      const Shape flat{static_cast<std::int64_t>(sent.count())};
      EXPECT_EQ(difference(reshape(cluster.trainer(to).read(out), flat),
                           reshape(cluster.trainer(from).read(sent), flat)),
                "");
    }
  }
}

TEST(GpuMessages, OneWhoseTensorIsLateHoldsUpNoCollective) {
  GpuCluster cluster({0, 1}, impatient());
  choose_route(cluster);
  const std::shared_ptr<bool> released = block(cluster, 0, Queue::kOut);
  const std::array message{cluster->send(0, cluster.counting(0, 10, Queue::kOut), 1),
                           cluster->recv(1, cluster.counting(1, 10), 0)};
  cluster->run_for(50ms);
  ASSERT_TRUE(cluster.finish(cluster.sum_everywhere(10, {.name = "w"})));
  EXPECT_FALSE(message[0]->done());

  // A stream can then wait for it, before it has run.
  const auto wire =
      cluster.gpus().block(cluster->coordinator(0).gpu().bound()->stream(Queue::kWire));
  *released = true;
  ASSERT_TRUE(cluster->run_until([&] { return message[1]->hold_up != nullptr; }));
  EXPECT_FALSE(message[1]->done());
  *wire = true;
  ASSERT_TRUE(cluster.finish(message));
  EXPECT_FALSE(message[1]->error());
}

TEST(GpuMessages, AStreamCanWaitForOneWhoseTensorIsLate) {
  for (const gpu::Route route : {gpu::Route::kNccl, gpu::Route::kStaged}) {
    GpuCluster cluster({0, 1}, impatient(route));
    choose_route(cluster);
    // A staged send has to be on the host before it can go.
    const auto computed = block(cluster, 0, Queue::kOut);
    *computed = route == gpu::Route::kStaged;
    const auto vacated = block(cluster, 1, Queue::kOut);
    const TensorView sent = cluster.counting(0, 10, Queue::kOut);
    const TensorView out = cluster.counting(1, 10, Queue::kOut);
    const std::array message{cluster->send(0, sent, 1), cluster->recv(1, out, 0)};
    for (const auto& end : message) end->hurry();
    ASSERT_TRUE(cluster->run_until([&] { return message[1]->hold_up != nullptr; }));
    cluster->run_for(50ms);
    EXPECT_FALSE(message[1]->done());
    *computed = *vacated = true;
    ASSERT_TRUE(cluster.finish(message));
    EXPECT_EQ(difference(cluster.trainer(1).read(out), cluster.trainer(0).read(sent)), "");
  }
}

TEST(GpuMessages, NcclsErrorOrTheTimeoutEndsOneInTransfer) {
  for (const bool reports_error : {true, false}) {
    GpuCluster cluster({0, 1}, impatient());
    choose_route(cluster);
    cluster.gpus().block(cluster->coordinator(0).gpu().bound()->stream(Queue::kWire));
    cluster->send(0, cluster.counting(0, 10), 1);
    const Pending received = cluster->recv(1, cluster.counting(1, 10), 0);
    ASSERT_TRUE(cluster->run_until([&] { return received->hold_up != nullptr; }));
    cluster->stop(0);
    if (reports_error) cluster.gpus().nccl().cut_off(1);
    ASSERT_TRUE(cluster.finish(std::array{received}));
    EXPECT_THAT(message_of(received->error()),
                testing::HasSubstr(reports_error ? "remote process exited" : "recv from rank 0"));
    EXPECT_EQ(cluster.gpus().nccl().aborted(), 1);
  }
}

}  // namespace
}  // namespace gradwire::test

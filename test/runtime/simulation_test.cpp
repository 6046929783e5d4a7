// Random jobs on simulated ranks. A failure names its seed; SIMULATION_SEEDS=FIRST,COUNT replays
// it, or runs more.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "test/support/cases.hpp"
#include "test/support/cluster.hpp"

namespace gradwire::test {
namespace {

Request request(const Case& made, int rank, int size) {
  const Call& call = made.calls[rank];
  switch (made.kind) {
    case OpKind::kBroadcast:
      return request_broadcast(call.input, made.root, size, call.plain_options());
    case OpKind::kAllgather:
      return request_allgather(call.input, call.plain_options());
    case OpKind::kReduceScatter:
      return request_reduce_scatter(call.input, rank, size, call.options);
    case OpKind::kAlltoall:
      return request_alltoall(call.input, call.splits, size, call.plain_options());
    default:
      return request_allreduce(call.input, call.options);
  }
}

Settings random_settings(std::mt19937& random) {
  Settings settings;
  if (random() % 4 != 0) settings.pace.slice_bytes = 256 + random() % 20000;
  if (random() % 3 == 0) settings.pace.fusion_bytes = random() % 2 * 9000;
  if (random() % 2 == 0) settings.pace.window_bytes = 1 + random() % 100000;
  settings.policy = random() % 4 == 0 ? Policy::kFifo : Policy::kPriority;
  settings.shared_memory = random() % 3 != 0;
  return settings;
}

// Each rank submits the cases in its own order, at its own times. Those from `present` on join.
void run_step(Cluster& cluster, CaseMaker& maker, std::mt19937& random, int present) {
  std::vector<Case> cases;
  cases.reserve(8);
  for (int i = 0; i < 8; ++i) cases.push_back(maker.make(i == 0 ? "" : std::to_string(i), present));
  std::vector<int> order(cases.size() * present);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);

  std::vector<std::shared_ptr<Completion>> pending;
  int joined = cluster.size();
  for (const int item : order) {
    const int rank = item % present;
    pending.push_back(cluster.submit(rank, request(cases[item / present], rank, cluster.size())));
    if (joined > present && random() % 8 == 0) pending.push_back(cluster.join(--joined));
    for (unsigned ticks = random() % 3; ticks > 0; --ticks) cluster.tick();
  }
  while (present < cluster.size() && joined > 0) pending.push_back(cluster.join(--joined));
  ASSERT_TRUE(cluster.run_until([&] {
    return std::all_of(pending.begin(), pending.end(), [](const auto& one) { return one->done(); });
  }));

  auto item = order.begin();
  for (const auto& completion : pending) {
    ASSERT_FALSE(completion->error()) << message_of(completion->error());
    if (completion->result.data == nullptr) continue;  // a join
    const Case& made = cases[*item / present];
    const int rank = *item++ % present;
    ASSERT_EQ(difference(completion->result, made.calls[rank].expected), "")
        << made.description << " on rank " << rank;
  }
  ASSERT_EQ(item, order.end());
}

void run_job(unsigned seed) {
  std::mt19937 random(seed);
  std::vector<int> host_ids(1 + random() % 9);
  const unsigned hosts = 1 + random() % 6;
  for (int& id : host_ids) id = static_cast<int>(random() % hosts);
  Cluster cluster(host_ids, random_settings(random), seed);
  CaseMaker maker(host_ids, seed, 12000);
  for (int step = 0; step < 4 && !testing::Test::HasFailure(); ++step) {
    const bool uneven = random() % 4 == 0;
    run_step(cluster, maker, random,
             uneven ? 1 + static_cast<int>(random() % host_ids.size()) : cluster.size());
  }
  for (int rank = 0; rank < cluster.size(); ++rank) cluster.coordinator(rank).leave();
  for (int rank = 0; rank < cluster.size(); ++rank) {
    ASSERT_TRUE(cluster.run_until([&] { return cluster.coordinator(rank).finished(); }));
    ASSERT_EQ(cluster.coordinator(rank).stats().slices, cluster.coordinator(0).stats().slices);
  }
}

TEST(Simulation, EveryRankGetsTheReferenceBitsWhateverThePlacementSlicesAndTiming) {
  const char* chosen = std::getenv("SIMULATION_SEEDS");
  const std::string range = chosen != nullptr ? chosen : "0,250";
  const unsigned first = std::stoul(range);
  const unsigned count = std::stoul(range.substr(range.find(',') + 1));
  for (unsigned seed = first; seed < first + count && !HasFailure(); ++seed) {
    SCOPED_TRACE("SIMULATION_SEEDS=" + std::to_string(seed) + ",1");
    run_job(seed);
  }
}

}  // namespace
}  // namespace gradwire::test

// Random jobs with tensors on fake GPUs, on both routes. A failure names its seed.

#include "collectives/device/link.hpp"
#include "test/device/gpu_cluster.hpp"
#include "test/support/norms.hpp"

namespace gradwire::test {
namespace {

Settings random_settings(std::mt19937& random) {
  Settings settings;
  if (random() % 4 != 0) settings.pace.slice_bytes = 1024 + random() % 20000;
  if (random() % 4 == 0) settings.pace.fusion_bytes = 0;
  if (random() % 2 == 0) settings.pace.window_bytes = 1 + random() % 100000;
  return settings;
}

// Most cases are on the GPU. A name may move between host and GPU, and takes its residual along.
void run_step(GpuCluster& cluster, CaseMaker& maker, std::mt19937& random, int present) {
  constexpr int kCases = 8;
  std::vector<Case> cases;
  std::vector<std::string> members;
  long double squares = 0;
  for (int i = 0; i < kCases; ++i) {
    Case& made = cases.emplace_back(maker.make(i < 2 ? "" : std::to_string(i), present));
    if (enrol(made)) {
      members.push_back(std::to_string(i));
      squares += squares_in(made.calls[0].expected);
    }
    if (random() % 5 == 0) continue;
    for (int rank = 0; rank < present; ++rank) cluster.trainer(rank).move(made.calls[rank], random);
  }
  std::vector<std::shared_ptr<Completion>> pending;
  for (int rank = 0; rank < present; ++rank) {
    std::array<int, kCases> order{};
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin() + 1, order.end(), random);  // the two unnamed keep their order
    pending.resize(pending.size() + kCases);
    for (const int i : order) {
      pending[rank * kCases + i] =
          cluster->submit(rank, operation_for(cases[i], rank, cluster->size()));
      const auto& hurry = pending[rank * kCases + i]->hurry;
      if (random() % 3 == 0 && hurry) hurry();
      if (random() % 3 == 0) cluster->tick();
    }
  }
  for (int rank = 0; rank < present; ++rank) {
    pending.push_back(cluster->submit(rank, make_norm(members, "norm", {})));
  }
  for (int rank = 0; present < cluster->size() && rank < cluster->size(); ++rank)
    pending.push_back(cluster->join(rank));
  ASSERT_TRUE(cluster.finish(pending));

  for (int rank = 0; rank < present; ++rank) {
    const Completion& norm = *pending[present * kCases + rank];
    ASSERT_FALSE(norm.error()) << message_of(norm.error());
    expect_norm(norm.result.values<double>()[0], squares);
  }
  for (int item = 0; item < present * kCases; ++item) {
    const int rank = item / kCases;
    const Case& made = cases[item % kCases];
    const TensorView& result = pending[item]->result;
    ASSERT_FALSE(pending[item]->error()) << message_of(pending[item]->error());
    ASSERT_EQ(result.device, made.calls[rank].input.device);
    ASSERT_EQ(difference(cluster.trainer(rank).read(result), made.calls[rank].expected), "")
        << made.description << " on rank " << rank;
  }
}

void run_job(unsigned seed, gpu::Route route) {
  SCOPED_TRACE("seed " + std::to_string(seed));
  std::mt19937 random(seed);
  std::vector<int> host_ids(1 + random() % 5);
  for (int& id : host_ids) id = static_cast<int>(random() % 3);
  // NCCL is exempt from the order of two levels, which the reference follows.
  if (route == gpu::Route::kNccl) std::iota(host_ids.begin(), host_ids.end(), 0);
  Settings settings = random_settings(random);
  settings.gpu_route = route;
  GpuCluster cluster(host_ids, settings, seed);
  for (int rank = 0; rank < cluster->size() && route == gpu::Route::kNccl; ++rank)
    cluster->coordinator(rank).gpu().bind(0);

  CaseMaker maker(host_ids, seed, 9000);
  for (int step = 0; step < 4 && !testing::Test::HasFailure(); ++step) {
    const bool uneven = random() % 4 == 0;
    run_step(cluster, maker, random,
             uneven ? 1 + static_cast<int>(random() % host_ids.size()) : cluster->size());
  }
  for (int rank = 0; rank < cluster->size(); ++rank) cluster->coordinator(rank).leave();
  for (int rank = 0; rank < cluster->size(); ++rank) {
    ASSERT_TRUE(cluster->run_until([&] { return cluster->coordinator(rank).finished(); }));
  }
  const int communicators = route == gpu::Route::kNccl ? cluster->size() : 0;
  EXPECT_EQ(cluster.gpus().nccl().started(), communicators);
  EXPECT_EQ(cluster.gpus().nccl().closed(), communicators);
}

constexpr unsigned kSeeds = 60;

TEST(GpuSimulation, NcclGivesTheReferenceBits) {
  for (unsigned seed = 0; seed < kSeeds && !HasFailure(); ++seed) run_job(seed, gpu::Route::kNccl);
}

TEST(GpuSimulation, StagingGivesTheReferenceBits) {
  for (unsigned seed = 0; seed < kSeeds && !HasFailure(); ++seed)
    run_job(seed, gpu::Route::kStaged);
}

// The groups form a ring, so that any two ranks can agree and all three still wait for each other.
TEST(GpuSimulation, OverlappingGroupsNeverCrossTheirCalls) {
  const std::vector<std::vector<int>> groups = {{0, 1}, {1, 2}, {0, 2}, {0, 1, 2, 3}, {2, 3}};
  for (unsigned seed = 0; seed < 20 && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    std::mt19937 random(seed);
    GpuCluster cluster({0, 1, 2, 3}, {.pace = {.slice_bytes = 1024}}, seed);
    struct Member {
      int rank;
      std::size_t group;
      std::shared_ptr<Lane> lane;
    };
    std::vector<Member> members;
    for (std::size_t group = 0; group < groups.size(); ++group) {
      for (int rank = 0; rank < cluster->size(); ++rank) {
        Coordinator& coordinator = cluster->coordinator(rank);
        const Channel channel = coordinator.reserve_channel();
        if (std::ranges::count(groups[group], rank) == 0) continue;
        members.push_back(
            {rank, group,
             coordinator.open_lane(channel, groups[group], static_cast<int>(group) + 1)});
      }
    }
    for (int step = 0; step < 3; ++step) {
      std::shuffle(members.begin(), members.end(), random);
      std::vector<OperationPtr> operations;
      for (const Member& member : members) {
        // Sending everything keeps the sums, and adds the waits of a sparse slice.
        const Compression codec = Compression::parse(member.group % 2 == 1 ? "topk:1" : "none");
        const OperationPtr& operation = operations.emplace_back(make_allreduce(
            cluster.counting(member.rank, 1500), {.name = "w", .compression = codec}));
        Coordinator& coordinator = cluster->coordinator(member.rank);
        await_streams(*operation, coordinator.gpu());
        member.lane->names().claim("w");
        coordinator.run(cluster->now(), [&] { member.lane->submit(operation); });
        if (random() % 2 == 0) cluster->tick();
      }
      ASSERT_TRUE(cluster.finish(operations));
      for (std::size_t i = 0; i < members.size(); ++i)
        cluster.expect_sum(members[i].rank, operations[i], groups[members[i].group]);
    }
  }
}

}  // namespace
}  // namespace gradwire::test

// Tables with no fixed size: their lists of ids, their memory, and their rounds on a simulated job.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include "test/runtime/store/store_cluster.hpp"

namespace gradwire::store {
namespace {

using Ids = std::vector<std::int64_t>;

TEST(IdList, KeepsEachIdsRowAndAgeThroughGrowthAndRemovals) {
  IdList list;
  list.keep_order(true);
  const Column rows(DType::kInt64, 0, 32);
  std::map<std::int64_t, std::int64_t> last_round;
  std::mt19937_64 random(0);
  for (std::int64_t round = 0; round < 60'000; ++round) {
    const auto id = static_cast<std::int64_t>(random() % 30'000 << 49);
    const std::size_t index = list.find(id);
    ASSERT_EQ(index != IdList::kAbsent, last_round.contains(id));
    last_round[id] = round;
    if (index == IdList::kAbsent) {
      rows.integers(list.insert(id, round, {&rows, 1}))[31] = ~id;
    } else if (round % 3 == 0) {
      list.remove(index, {&rows, 1});
      last_round.erase(id);
    } else {
      list.renew(index, round);
    }
  }
  ASSERT_GT(rows.view().bytes(), 4 << 20) << "it has outgrown its first mapping";
  std::int64_t previous = -1;
  for (std::size_t index = list.oldest(); index != IdList::kAbsent; index = list.newer(index)) {
    ASSERT_EQ(rows.integers(index)[31], ~list.id(index));
    ASSERT_EQ(last_round.extract(list.id(index)).mapped(), list.round(index));
    ASSERT_LT(std::exchange(previous, list.round(index)), list.round(index));
  }
  EXPECT_THAT(last_round, testing::IsEmpty());
}

TEST(ShardOfId, IdsWithAPatternSpreadEvenly) {
  for (const std::size_t ranks : {2, 3, 8}) {
    for (const std::uint64_t stride :
         {std::uint64_t{ranks}, std::uint64_t{1} << 50, ~std::uint64_t{0}}) {
      std::vector<int> counts(ranks);
      for (std::uint64_t i = 0; i < 2000 * ranks; ++i) {
        ++counts[shard_of_id(static_cast<std::int64_t>(i * stride), ranks)];
      }
      EXPECT_THAT(counts, testing::Each(testing::AllOf(testing::Gt(1850), testing::Lt(2150))));
    }
  }
}

TEST(Eviction, TakesTheOldestOfAllShardsOrAsksForMore) {
  const std::vector<Occupancy> shards{{4, 1, {{1, 5}, {2, -3}, {3, 0}}, false},
                                      {6, 2, {{1, 7}, {2, -4}}, true}};
  const auto chosen = [&](std::size_t own, std::size_t most) {
    return choose_eviction(shards, own, most);
  };
  EXPECT_EQ(chosen(0, 10), (Eviction{Eviction::kDrop, 0}));
  EXPECT_EQ(chosen(1, 9), (Eviction{Eviction::kDrop, 0}));
  EXPECT_EQ(chosen(0, 7), (Eviction{Eviction::kDrop, 1}));
  EXPECT_EQ(chosen(1, 7), (Eviction{Eviction::kDrop, 2}));
  EXPECT_EQ(chosen(0, 6), (Eviction{Eviction::kListMore, 1, 1}));
  EXPECT_EQ(chosen(0, 2), (Eviction{Eviction::kRoundTooLarge, 3}));
}

TEST(UnboundedRows, TheCountsOfRareIdsAreBoundedAndTheOldestGoFirst) {
  UnboundedRows table;
  table.set_limits({.admit_after = 2});
  const std::vector<Column> columns{{DType::kFloat32, 0, 1}};
  std::int64_t round = 0;
  const auto push = [&](std::int64_t first, std::size_t count) {
    Ids ids(count);
    std::iota(ids.begin(), ids.end(), first);
    RoundRows rows = table.locate(ids);
    EXPECT_TRUE(table.admit(rows, ++round, columns));
    table.evict(0, round, columns);
  };
  push(-10, 10);
  push(0, UnboundedRows::kLeastIdsCounted - 4);
  EXPECT_EQ(table.waiting.size(), UnboundedRows::kLeastIdsCounted);
  push(-10, 10);
  EXPECT_THAT(table.held.ids().view().values<std::int64_t>(), testing::ElementsAre(-4, -3, -2, -1));
}

TEST(AvailableMemory, IsTheLeastThatTheHostAndEachEnclosingCgroupLeave) {
  const auto root =
      std::filesystem::path(testing::TempDir()) / ("gradwire-root-" + std::to_string(getpid()));
  const auto write = [&](const char* file, const char* text) {
    create_directories((root / file).parent_path());
    std::ofstream(root / file) << text;
  };
  write("proc/meminfo", "MemTotal: 90 kB\nMemAvailable: 8 kB\nSwapFree: 2 kB\n");
  EXPECT_EQ(available_memory_bytes(root), 10 << 10);
  write("proc/self/cgroup", "1:cpu:/other\n0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  write("sys/fs/cgroup/job/memory.max", "5000\n");
  write("sys/fs/cgroup/job/memory.current", "4000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 3700\ninactive_file 200\nactive_file 100\n");
  EXPECT_EQ(available_memory_bytes(root), 1300);
  remove_all(root);
}

// Workers run two rounds ahead and messages cross in any order, yet every pull sees its own round.
TEST(UnboundedTable, TheOldestRowsOfTheWholeTableGoOnAnyNumberOfRanks) {
  constexpr std::size_t kMost = 200;
  for (unsigned seed = 0; seed < 40; ++seed) {
    const int ranks = 1 + static_cast<int>(seed % 5);
    StoreCluster cluster(ranks, seed);
    cluster.set_optimizer(
        {.lr = 1, .clip_norm = seed % 2 == 0 ? std::optional(1e9) : std::nullopt});
    const KeyInfo& table = cluster.add_unbounded("t", 1, {.max_rows = kMost});
    Ids all(600);
    std::iota(all.begin(), all.end(), -300);
    std::mt19937 random(seed);
    std::map<std::int64_t, std::pair<int, float>> rows;
    std::vector<std::pair<Pending, std::vector<float>>> pulls;
    for (int round = 1; round <= 12; ++round) {
      // Some rounds load one shard alone, so that the others list too few of their oldest.
      Ids pool;
      std::ranges::copy_if(all, std::back_inserter(pool), [&](std::int64_t id) {
        return round % 3 != 0 || shard_of_id(id, ranks) == 0;
      });
      for (int rank = 0; rank < ranks; ++rank) {
        Ids ids;
        std::ranges::sample(pool, std::back_inserter(ids), 150 / ranks, random);
        const std::vector<float> gradient(ids.size(), static_cast<float>(rank + 1));
        for (const std::int64_t id : ids) rows[id] = {round, rows[id].second - gradient[0]};
        cluster.submit(rank, row_push_transfer(table, view(ids),
                                               tensor_of(gradient, {std::ssize(ids), 1}), {}, 256));
      }
      while (rows.size() > kMost) {
        rows.erase(
            std::ranges::min_element(rows, {}, [](const auto& row) { return row.second.first; }));
      }
      std::vector<float> expected;
      for (const std::int64_t id : all) expected.push_back(rows.contains(id) ? rows[id].second : 0);
      pulls.emplace_back(
          cluster.submit(round % ranks, row_pull_transfer(table, view(all), {}, 256).second),
          expected);
    }
    cluster.settle();
    for (const auto& [pull, expected] : pulls)
      ASSERT_EQ(result_of(pull), expected) << "seed " << seed;
  }
}

TEST(UnboundedTable, ListingIdsMissesNoneThatStaysWhileAnotherWorkerEvicts) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    StoreCluster cluster(2, seed, {.mode = StoreMode::kAsync});
    cluster.set_optimizer({.lr = 1});
    const KeyInfo& table = cluster.add_unbounded("t", 1, {.max_rows = 400});
    const auto push = [&](std::int64_t first, std::size_t count) {
      Ids ids(count);
      std::iota(ids.begin(), ids.end(), first);
      cluster.submit(
          1, row_push_transfer(table, view(ids),
                               tensor_of(std::vector<float>(count, 1), {std::ssize(ids), 1}), {},
                               4096));
    };
    for (std::int64_t first = 0; first < 500; first += 100) push(first, 100);
    cluster.settle();
    const Pending listed =
        cluster.submit(0, ids_transfer(table, std::vector<std::size_t>{200, 200}, 8));
    for (std::int64_t first = 500; first < 600; first += 10) push(first, 10);
    cluster.settle();
    const auto ids = listed->result.values<std::int64_t>();
    const std::set found(ids.begin(), ids.end());
    for (std::int64_t id = 300; id < 500; ++id) ASSERT_TRUE(found.contains(id)) << id;
  }
}

}  // namespace
}  // namespace gradwire::store

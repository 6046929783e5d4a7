// What is decided about an allreduce with no communication: its algorithm, its owners, its sketch.

#include <gmock/gmock.h>

#include <cmath>
#include <functional>
#include <random>
#include <set>

#include "collectives/algorithms/shards.hpp"
#include "collectives/reduce/squares.hpp"
#include "common/algorithm_choice.hpp"
#include "gradwire/limits.hpp"

namespace gradwire {
namespace {

constexpr std::size_t kKiB = 1024;

TEST(ChooseAlgorithm, FollowsTheTable) {
  using enum Algorithm;
  using enum Payload;
  struct Row {
    AllreduceCase given;
    Algorithm expected;
  };
  // ranks, hosts, bytes, payload, two levels, shared memory, by library
  const std::vector<Row> rows = {
      {{1, 1, 999 * kKiB}, kOneHop},
      {{2, 2, 64 * kKiB}, kOneHop},
      {{2, 2, 64 * kKiB + 1}, kTwoHops},
      {{4, 4, 5 * kKiB}, kOneHop},
      {{4, 4, 6 * kKiB}, kTwoHops},
      {{16, 16, 4}, kOneHop},
      {{17, 17, 4}, kTwoHops},
      {{33, 33, 4, kDense, true}, kTwoLevel},
      {{4, 1, 4, kDense, false, true}, kWithinHost},
      {{4, 1, 999 * kKiB, kDense, false, true}, kWithinHost},
      {{4, 1, 999 * kKiB}, kTwoHops},
      {{4, 2, 2 * kKiB, kDense, true, true}, kOneHop},
      {{4, 2, 3 * kKiB, kDense, true, true}, kHierarchical},
      {{4, 2, 3 * kKiB, kDense, true, false}, kTwoLevel},
      {{4, 2, 4, kDense, true, true, true}, kLibrary},
      {{2, 2, 4, kDenseHalf}, kTwoHops},
      {{4, 2, 4, kDenseHalf, true, true}, kTwoHops},
      {{33, 33, 4, kDenseHalf, true}, kTwoLevel},
      {{2, 2, 999 * kKiB, kCoded}, kOneHop},
      {{4, 4, 5 * kKiB, kCoded}, kOneHop},
      {{4, 1, 6 * kKiB, kCoded, false, true, true}, kTwoHops},
      {{33, 33, 4, kCoded, true}, kTwoHops},
      {{2, 1, 999 * kKiB, kCodedAlike}, kOneHop},
      {{3, 1, 4, kCodedAlike}, kTwoHops},
  };
  for (std::size_t i = 0; i < rows.size(); ++i) {
    EXPECT_EQ(choose_algorithm(rows[i].given), rows[i].expected) << "row " << i;
  }
}

/// Each element's owner, when the tensor is cut into slices of some `grains`.
std::vector<int> owners_when_cut(const Shards& shards, std::size_t count, std::size_t grains) {
  std::vector<int> owners(count, -1);
  for (std::size_t offset = 0; offset < shards.units(); offset += grains * shards.grain()) {
    const Range units{offset, std::min(grains * shards.grain(), shards.units() - offset)};
    for (std::size_t shard = 0; shard < shards.size(); ++shard) {
      const Range run = shards.elements(shard, units);
      EXPECT_TRUE(run.count == 0 || run.offset % 64 == 0);
      EXPECT_TRUE(run.count == units.count / shards.size() || run.end() == count) << "uneven";
      for (std::size_t i = run.offset; i < run.end(); ++i) {
        EXPECT_EQ(std::exchange(owners.at(i), shards.owner(shard)), -1) << "covered twice";
      }
    }
  }
  return owners;
}

TEST(Shards, GiveEachElementOneOwnerWhateverTheSlices) {
  for (const int ranks : {1, 2, 3, 40}) {
    for (const std::size_t count : {0, 1, 2047, 2048, 5001, 50'001}) {
      const Shards shards(count, ranks, "w");
      const std::vector<int> owners = owners_when_cut(shards, count, 1);
      EXPECT_THAT(owners, testing::Each(testing::AllOf(testing::Ge(0), testing::Lt(ranks))));
      EXPECT_EQ(owners, owners_when_cut(shards, count, 7));
      const std::size_t used = std::set(owners.begin(), owners.end()).size();
      if (count < 2048) {
        EXPECT_LE(used, 1);
      } else if (count > 50'000) {
        EXPECT_EQ(used, ranks);
      }
    }
  }
}

TEST(Shards, SpreadSmallTensorsOverTheRanks) {
  std::vector<int> owned(4);
  for (int layer = 0; layer < 400; ++layer) {
    ++owned.at(Shards(100, 4, "layer." + std::to_string(layer) + ".bias").owner(0));
  }
  EXPECT_THAT(owned, testing::Each(testing::Gt(75)));
}

double squares_of(const std::vector<float>& values) {
  return sum_of_squares(std::as_bytes(std::span(values)).data(), DType::kFloat32, values.size());
}

// Gradients are far from random: a matrix's often has a low rank, or a few heavy columns.
TEST(Sketch, KeepsTheNormOfStructuredTensorsWithinFivePercent) {
  constexpr std::size_t kWidth = 1024;
  std::mt19937 random(1);
  std::vector<float> normal(2 * kWidth);
  for (float& value : normal) value = std::normal_distribution<float>()(random);
  const std::vector<std::function<float(std::size_t, std::size_t)>> patterns = {
      [](std::size_t, std::size_t) { return 1.0F; },
      [](std::size_t, std::size_t column) { return column == 5 ? 1.0F : 0.0F; },
      [&](std::size_t row, std::size_t column) { return normal[row] * normal[kWidth + column]; },
  };
  for (const auto& pattern : patterns) {
    std::vector<float> matrix(1000 * kWidth + 3);
    for (std::size_t i = 0; i < matrix.size(); ++i) matrix[i] = pattern(i / kWidth, i % kWidth);
    for (std::uint64_t seed = 0; seed < 20; seed += 2) {
      std::vector<float> sketch(kSketchSize);
      for (const std::uint64_t twin : {seed, seed + 1}) {
        add_to_sketch(sketch.data(), std::as_bytes(std::span(matrix)).data(), DType::kFloat32,
                      matrix.size(), twin);
      }
      EXPECT_NEAR(std::sqrt(squares_of(sketch) / (2 * squares_of(matrix))), 1, 0.05);
    }
  }
}

}  // namespace
}  // namespace gradwire

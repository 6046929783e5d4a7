// Layouts, row initializers, schedules, options and update loops.
// test/python/suite_store_training.py holds the optimizers to torch.optim.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "runtime/store/model/key_shard.hpp"
#include "runtime/store/model/optimizer.hpp"
#include "runtime/store/model/row_init.hpp"
#include "runtime/store/model/schedule.hpp"
#include "test/common/simd_levels.hpp"

namespace gradwire::store {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Layout, PiecesTileADenseKeyAndItsShardsArrays) {
  for (const std::size_t elements : {0, 1, 17, 1023, 2048, 5000, 100003}) {
    for (const int ranks : {1, 2, 3, 7}) {
      for (const std::size_t piece_elements : {1, 100, 4000}) {
        const Layout layout = Layout::dense(elements, ranks, ranks / 2, piece_elements);
        std::vector<int> covered(elements);
        for (std::size_t index = 0; index < layout.piece_count(); ++index) {
          const Piece piece = layout.piece(index);
          const Part part = layout.part(piece.shard);
          ASSERT_LE(piece.count, std::max<std::size_t>(piece_elements, 64));
          ASSERT_LT(piece.position, layout.pieces_on(piece.shard));
          ASSERT_EQ(piece.first, part.first + piece.offset);
          ASSERT_LE(piece.offset + piece.count, part.count);
          for (std::size_t i = 0; i < piece.count; ++i) ++covered.at(piece.first + i);
        }
        ASSERT_THAT(covered, Each(1)) << elements << " elements on " << ranks;
      }
    }
  }
}

TEST(Layout, LargeKeysAndTablesAreSpreadEvenly) {
  const Layout dense = Layout::dense(1000003, 3, 1, 4000);
  const Layout table = Layout::table(10, 4, 3);
  for (int shard = 0; shard < 3; ++shard) {
    EXPECT_NEAR(dense.elements_on(shard), 1000003 / 3.0, 4000);
    EXPECT_EQ(table.part(shard), (Part{static_cast<std::size_t>(shard), 3, shard == 0 ? 4U : 3U}));
  }
}

std::vector<float> rows_of(const char* spec, std::uint64_t seed, Part part, std::size_t width) {
  std::vector<float> rows(part.count * width, NAN);
  const RowInitializer initializer(spec, seed);
  for (std::size_t i = 0; i < part.count; ++i) {
    initializer.fill(static_cast<std::int64_t>(part.first + i * part.stride), width,
                     DType::kFloat32, address(view(rows), i * width));
  }
  return rows;
}

TEST(RowInitializer, ARowDependsOnTheSeedAndItsIdAlone) {
  for (const char* spec : {"normal:1", "uniform:1"}) {
    const std::vector<float> all = rows_of(spec, 7, {0, 1, 9}, 5);
    const std::vector<float> some = rows_of(spec, 7, {2, 3, 3}, 5);
    for (std::size_t i = 0; i < some.size(); ++i)
      EXPECT_EQ(some[i], all[(2 + i / 5 * 3) * 5 + i % 5]);
    EXPECT_EQ(std::set(all.begin(), all.end()).size(), all.size());
    EXPECT_NE(rows_of(spec, 8, {0, 1, 9}, 5), all);
  }
}

TEST(RowInitializer, ValuesHaveTheRequestedSpread) {
  const auto moment = [](const std::vector<float>& values, int power) {
    double sum = 0;
    for (const float value : values) sum += std::pow(value, power);
    return sum / static_cast<double>(values.size());
  };
  const std::vector<float> normal = rows_of("normal:2", 0, {0, 1, 50000}, 4);
  EXPECT_NEAR(moment(normal, 1), 0, 0.02);
  EXPECT_NEAR(moment(normal, 2), 4, 0.06);
  EXPECT_NEAR(moment(normal, 4), 48, 2);
  const std::vector<float> uniform = rows_of("uniform:3", 0, {0, 1, 50000}, 4);
  EXPECT_NEAR(moment(uniform, 1), 0, 0.02);
  EXPECT_NEAR(moment(uniform, 2), 3, 0.04);
  EXPECT_THAT(uniform, Each(testing::FloatNear(0, 3)));
  EXPECT_THAT(rows_of("zeros", 0, {0, 1, 3}, 4), Each(0));
}

TEST(RowInitializer, RefusesWhatItCannotRead) {
  for (const char* spec :
       {"", "ones", "normal", "normal:", "normal:-1", "uniform:nan", "zeros:1"}) {
    EXPECT_THROW(RowInitializer(spec, 0), InvalidArgument) << spec;
  }
}

TEST(Schedule, ABaseRateOfZeroStopsEverySchedule) {
  const Schedule cosine{.kind = ScheduleKind::kCosine, .decay_steps = 4, .end_lr = 0.1};
  const Schedule steps{.kind = ScheduleKind::kPiecewise, .boundaries = {2}, .values = {0.5, 0.25}};
  EXPECT_EQ(scheduled_rate(cosine, 1, 9), 0.1);
  EXPECT_EQ(scheduled_rate(cosine, 0, 9), 0);
  EXPECT_EQ(scheduled_rate(steps, 1, 2), 0.5);
  EXPECT_EQ(scheduled_rate(steps, 0, 2), 0);
}

TEST(OptimizerOptions, ReadBackAsTheyWereWritten) {
  const Optimizer adam = Optimizer::parse(
      R"({"type": "AdamW", "betas": [0.5, 0.75], "clip_norm": 2,
          "schedule": {"type": "polynomial", "decay_steps": 1e3, "cycle": true}})");
  EXPECT_EQ(adam.lr, 1e-3);
  EXPECT_EQ(adam.weight_decay, 1e-2);
  EXPECT_EQ(adam.schedule.decay_steps, 1000);
  EXPECT_EQ(Optimizer::parse(to_string(adam)), adam);
}

TEST(OptimizerOptions, MistakesAreNamed) {
  const std::pair<const char*, const char*> mistakes[] = {
      {R"({"type": "lamb"})", "adagrad"},
      {R"({"type": "adam", "momentum": 0.9})", "no option 'momentum'"},
      {R"({"lr": -1})", "lr must be"},
      {R"({"lr": "fast"})", "lr must be a number"},
      {R"({"nesterov": true})", "nesterov needs"},
      {R"({"type": "adam", "betas": [0.9, 1]})", "betas"},
      {R"({"clip_norm": 1, "clip_value": 1})", "not both"},
      {R"({"schedule": {"type": "cosine"}})", "decay_steps"},
      {R"({"schedule": {"decay_steps": 5}})", "no option 'decay_steps'"},
      {R"({"schedule": {"warmup_steps": 1.5}})", "whole number"},
      {R"({"schedule": {"type": "piecewise", "boundaries": [1], "values": [1]}})", "one more"},
      {R"({"schedule": {"type": "piecewise", "boundaries": [2, 2], "values": [1, 1, 1]}})", "rise"},
      {"{", "JSON"},
  };
  for (const auto& mistake : mistakes) {
    EXPECT_THAT([&] { Optimizer::parse(mistake.first); },
                ThrowsMessage<InvalidArgument>(HasSubstr(mistake.second)));
  }
  EXPECT_THROW(resolve({.kind = OptimizerKind::kAdam, .momentum = 0.9}), InvalidArgument);
}

/// The values after three updates, made in runs of `run_length`.
std::vector<float> trained(const Optimizer& optimizer, std::size_t run_length) {
  constexpr std::size_t kCount = 203;
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  const auto draw = [&] { return normal(random); };
  KeyShard key_shard(std::make_shared<KeyInfo>(KeyInfo{
                         {"w", DType::kFloat32, {kCount}}, 0, Layout::dense(kCount, 1, 0, 1024)}),
                     0);
  const std::span<float> values = key_shard.values().view().values<float>();
  std::generate(values.begin(), values.end(), draw);
  key_shard.reset_state(key_shard.set_optimizer(std::make_shared<Optimizer>(optimizer)));
  for (int step = 0; step < 3; ++step) {
    std::vector<float> gradient(kCount);
    std::generate(gradient.begin(), gradient.end(), draw);
    std::vector<store::Run> runs;
    for (std::size_t at = 0; at < kCount; at += run_length) {
      runs.push_back({at, std::min(run_length, kCount - at), address(view(gradient), at)});
    }
    key_shard.update(0, runs);
  }
  return {values.begin(), values.end()};
}

using Update = OnEachSimdLevel;
GRADWIRE_ON_EACH_SIMD_LEVEL(Update);

TEST_P(Update, VectorsGiveTheBitsOfSingleElements) {
  for (const char* json : {R"({"momentum": 0.9, "nesterov": true, "clip_value": 0.5})",
                           R"({"type": "adagrad", "weight_decay": 0.1})",
                           R"({"type": "adamw", "amsgrad": true, "lr": 0.1})"}) {
    const Optimizer optimizer = Optimizer::parse(json);
    const std::vector<float> one_by_one = trained(optimizer, 1);
    EXPECT_EQ(trained(optimizer, 37), one_by_one) << json;
    EXPECT_EQ(trained(optimizer, 1000), one_by_one) << json;
  }
}

TEST_P(Update, RowwiseAdagradGivesTheBitsOfItsFormulaAtAnyWidth) {
  const Optimizer optimizer = Optimizer::parse(R"({"type": "rowwise_adagrad"})");
  std::mt19937 random(2);
  std::normal_distribution<float> normal;
  for (const std::size_t width : {1, 7, 8, 29, 64}) {
    std::vector<float> values(2 * width);
    std::vector<float> gradient(2 * width);
    std::vector<float> sums{0.5F, 2};
    for (auto* each : {&values, &gradient})
      std::ranges::generate(*each, [&] { return normal(random); });
    std::vector<float> expected = values;
    for (std::size_t row = 0; row < 2; ++row) {
      const float* g = &gradient[row * width];
      std::array<float, 8> partial{};
      for (std::size_t i = 0; i < width; ++i) partial[i % 8] += g[i] * g[i];
      const float mean =
          std::accumulate(partial.begin(), partial.end(), 0.0F) / static_cast<float>(width);
      const float factor = 0.25F / (std::sqrt(sums[row] + mean) + 1e-10F);
      for (std::size_t i = 0; i < width; ++i) expected[row * width + i] -= factor * g[i];
    }
    const store::Run run{0, 2 * width, address(view(gradient))};
    apply_update(
        optimizer, {.rate = 0.25},
        {.values = address(view(values)), .state = {address(view(sums))}, .row_width = width},
        {&run, 1});
    EXPECT_EQ(values, expected) << width;
  }
}

}  // namespace
}  // namespace gradwire::store

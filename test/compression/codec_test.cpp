// Holds every codec to the plain reference, bit for bit, on every SIMD level.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <set>

#include "compression/cpu/top_k.hpp"
#include "compression/format/sparse.hpp"
#include "test/common/simd_levels.hpp"
#include "test/compression/blocks.hpp"

namespace gradwire {
namespace {

using testing::ElementsAre;

testing::AssertionResult same_floats(const Values& actual, const Values& expected) {
  return same_bits(std::as_bytes(std::span(actual)), std::as_bytes(std::span(expected)),
                   DType::kFloat32);
}

enum class Shape { kNormal, kWithExtremes, kTied, kMostlyZero, kRising, kFalling, kCount };

Values random_values(Random& random, std::size_t count, DType dtype) {
  const auto shape = static_cast<Shape>(random.below(static_cast<std::size_t>(Shape::kCount)));
  Values values = normal_values(random, count);
  for (std::size_t i = 0; i < count; ++i) {
    float& value = values[i];
    if (shape == Shape::kWithExtremes && random.below(8) == 0) value = random.extreme();
    if (shape == Shape::kTied) value = std::round(value) / 2;
    if (shape == Shape::kMostlyZero && random.below(300) != 0) value *= 0;
    if (shape == Shape::kRising) value = static_cast<float>(i) / static_cast<float>(count);
    if (shape == Shape::kFalling && i > count / 3) value /= 100;
    value = reference::round_to(dtype, value);
  }
  return values;
}

/// Ranks on hosts that reduce one tensor, step after step, with the codec and with the reference.
class Job {
 public:
  Job(Random& random, std::string_view spec, std::size_t count)
      : random_(random),
        compression_(Compression::parse(spec)),
        count_(count),
        dtype_(random.among({DType::kFloat32, DType::kFloat32, DType::kFloat16, DType::kBFloat16})),
        prescale_(random.among({1.0F, 1.0F, 0.3F, -2.0F})),
        hosts_(1 + random.below(3)) {
    for (std::vector<Rank>& host : hosts_) {
      host.resize(1 + random.below(3));
      ranks_ += static_cast<int>(host.size());
    }
    finish_ = {random.among({1, ranks_}), random.among({1.0F, 1.0F, -1.7F})};
  }

  void check_step() {
    std::vector<std::vector<Values>> sent;
    for (std::vector<Rank>& host : hosts_) {
      sent.emplace_back();
      for (Rank& rank : host) sent.back().push_back(start(rank));
    }
    const Block expected = to_bytes(reference::result(compression_, sent, finish_, dtype_), dtype_);
    const std::size_t width = size_of(dtype_);
    for (const auto& [offset, count] : random_runs()) {
      check_run(offset, count, ConstBytes(expected).subspan(offset * width, count * width));
    }
    for (const std::vector<Rank>& host : hosts_) {
      for (const Rank& rank : host) EXPECT_TRUE(same_floats(rank.residual, rank.expected_residual));
    }
  }

 private:
  struct Rank {
    ShiftedBytes gradient{0, 0};
    Values residual;
    Values old_residual;
    Values expected_residual;
    /// Null while the rank sits a step out.
    std::unique_ptr<Encoder> encoder;
  };

  /// In place, or into an array whose every element must be overwritten.
  Feedback feedback(Rank& rank) {
    if (random_.below(2) == 0) {
      rank.residual.resize(count_);
      return Feedback::in_place(rank.residual.data());
    }
    rank.old_residual = std::exchange(rank.residual, Values(count_, 77));
    return {rank.old_residual.empty() ? nullptr : rank.old_residual.data(), rank.residual.data()};
  }

  /// Returns what the rank should send.
  Values start(Rank& rank) {
    rank.encoder = nullptr;
    if (random_.below(8) == 0) return Values(count_);
    const Values values = random_values(random_, count_, dtype_);
    rank.gradient = ShiftedBytes(to_bytes(values, dtype_), random_.below(64));
    const Feedback residual = compression_.keeps_residual() ? feedback(rank) : Feedback{};
    rank.encoder = make_codec(compression_)
                       ->start({rank.gradient.data(), dtype_, count_, prescale_, residual});
    return reference::send(compression_, values, rank.expected_residual, prescale_);
  }

  /// Offsets and lengths that cover the tensor, in no order. Some are empty.
  std::vector<std::pair<std::size_t, std::size_t>> random_runs() {
    std::multiset<std::size_t> ends = {count_};
    for (std::size_t i = random_.below(4); i > 0; --i) ends.insert(random_.below(count_ + 1));
    std::vector<std::pair<std::size_t, std::size_t>> runs;
    std::size_t offset = 0;
    for (const std::size_t end : ends) {
      runs.emplace_back(offset, end - offset);
      std::swap(runs.back(), runs[random_.below(runs.size())]);
      offset = end;
    }
    return runs;
  }

  void check_run(std::size_t offset, std::size_t count, ConstBytes expected) {
    Blocks codec(compression_, count);
    std::vector<Block> from_hosts;
    for (std::vector<Rank>& host : hosts_) {
      std::vector<Block> blocks;
      for (Rank& rank : host) {
        blocks.push_back(rank.encoder ? codec.encode(*rank.encoder, offset) : codec.zeros());
        if (!rank.encoder) continue;
        // An allreduce in place overwrites each run once it is encoded.
        std::ranges::fill(rank.gradient.bytes().subspan(offset * size_of(dtype_), expected.size()),
                          std::byte{0x7b});
      }
      const bool as_it_is = blocks.size() == 1 && random_.below(2) == 0;
      from_hosts.push_back(as_it_is ? blocks[0]
                                    : codec.merge(blocks, static_cast<int>(blocks.size())));
    }
    EXPECT_TRUE(same_bits(codec.decode(from_hosts, finish_, dtype_), expected, dtype_));
    const Block concluded = codec.conclude(from_hosts, ranks_, finish_);
    EXPECT_TRUE(same_bits(codec.decode({concluded}, finish_, dtype_), expected, dtype_));
  }

  Random& random_;
  Compression compression_;
  std::size_t count_;
  DType dtype_;
  float prescale_;
  std::vector<std::vector<Rank>> hosts_;
  int ranks_ = 0;
  Finish finish_;
};

using Codecs = OnEachSimdLevel;

TEST_P(Codecs, MatchTheReferenceAtAnyLengthAlignmentAndCut) {
  std::uint64_t seed = 0;
  for (const char* spec : {"fp16", "bf16", "2bit:0.5", "2bit:0.3,error_feedback=false",
                           "threshold:2", "threshold:0.5", "threshold:0.05,error_feedback=false",
                           "topk:0.01", "topk:0.07,error_feedback=false", "topk:0.7", "topk:1"}) {
    for (const std::size_t count :
         {0, 1, 2, 15, 17, 63, 64, 65, 100, 129, 511, 2047, 2048, 2049, 4097, 9001}) {
      SCOPED_TRACE(fmt::format("{} of {} elements, seed {}", spec, count, ++seed));
      Random random(seed);
      Job job(random, spec, count);
      for (int step = 0; step < 3; ++step) job.check_step();
      ASSERT_FALSE(HasFailure());
    }
  }
}

TEST_P(Codecs, MatchTheReferenceOverSeveralSegments) {
  Random random(5);
  for (const char* spec : {"2bit", "threshold:2", "threshold:0.3", "topk:0.01"}) {
    SCOPED_TRACE(spec);
    Job(random, spec, 2 * kSegmentElements + 3).check_step();
  }
}

TEST_P(Codecs, WhatWasSentAndTheResidualAddUpToTheInputs) {
  constexpr std::size_t kCount = 1003;
  Random random(6);
  for (const char* spec : {"2bit:0.3", "threshold:2", "topk:0.01"}) {
    Blocks codec(spec, kCount);
    Values residual(kCount);
    std::vector<double> owed(kCount);
    for (int step = 0; step < 50; ++step) {
      const Values gradient = normal_values(random, kCount);
      const Values sent = codec.decode({codec.encode(gradient, residual.data())});
      for (std::size_t i = 0; i < kCount; ++i) owed[i] += double{gradient[i]} - sent[i];
    }
    for (std::size_t i = 0; i < kCount; ++i) ASSERT_NEAR(residual[i], owed[i], 1e-4) << spec;
  }
}

TEST_P(Codecs, InfNanAndOverflowShowInTheResultAndStayOutOfTheResidual) {
  constexpr std::size_t kCount = 200;
  constexpr float kHuge = std::numeric_limits<float>::max();
  for (const char* spec : {"2bit", "threshold", "topk:0.01"}) {
    Blocks codec(spec, kCount);
    Values gradient(kCount, 0.01F);
    Values residual(kCount, 0.02F);
    const std::set<std::size_t> bad = {3, 70, 71, 197, 198, 199};
    gradient[3] = gradient[197] = NAN;
    gradient[70] = gradient[198] = -HUGE_VALF;
    gradient[71] = gradient[199] = residual[71] = residual[199] = kHuge;
    const Values before = residual;
    const Values result = codec.decode({codec.conclude(
        {codec.encode(Values(kCount, 1)), codec.encode(gradient, residual.data())}, 2)});
    for (std::size_t i = 0; i < kCount; ++i) {
      EXPECT_EQ(std::isfinite(result[i]), !bad.contains(i)) << spec << " at " << i;
      EXPECT_EQ(residual[i], before[i] + (bad.contains(i) ? 0 : gradient[i])) << spec;
    }
  }
}

TEST_P(Codecs, TwoBitSumsOfManyRanksAreExactAndGrowWithTheLogarithm) {
  constexpr std::size_t kCount = 200;
  Random random(7);
  Blocks codec("2bit:1", kCount);
  Block sum = codec.zeros();
  Values expected(kCount);
  for (int ranks = 1; ranks <= 300; ++ranks) {
    Values gradient(kCount);
    for (float& value : gradient) value = random.among({-1.0F, 0.0F, 1.0F});
    // Both ends of the range, in a whole word and in the last one.
    gradient[0] = gradient[198] = 1;
    gradient[1] = gradient[199] = -1;
    for (std::size_t i = 0; i < kCount; ++i) expected[i] += gradient[i];
    sum = codec.merge({sum, codec.encode(gradient)}, ranks);
    ASSERT_EQ(codec.decode({sum}), expected) << ranks;
    // The levels -ranks to ranks, and one for NaN, in planes of 32 bytes.
    ASSERT_EQ(sum.size(), kBlockHeaderBytes + 32 * std::ceil(std::log2(2 * ranks + 2))) << ranks;
  }
}

TEST_P(Codecs, TopKIsExactWhateverItsEstimate) {
  Random random(8);
  const Compression compression = Compression::parse("topk:0.01");
  for (int round = 0; round < 60; ++round) {
    const Values gradient = random_values(random, 7000, DType::kFloat32);
    Values expected_residual = round % 2 == 0 ? normal_values(random, 7000) : Values(7000);
    Values residual = expected_residual;
    const Values expected = reference::send(compression, gradient, expected_residual);

    Gradient input = gradient_of(gradient, residual.data());
    const Values before = residual;
    if (round % 3 == 0) {
      input.residual.before = before.data();
      std::ranges::fill(residual, 77.0F);
    }
    const float estimate = random.among({1e-30F, 0.5F, 1.0F, 3.0F, 50.0F, HUGE_VALF});
    const Entries entries = select_top_k(input, 70, magnitude_bits(estimate));
    Values sent(7000);
    for (const Entry entry : entries) {
      sent[entry.index] = entry.value;
      if (std::isfinite(entry.value)) residual[entry.index] -= entry.value;
    }
    ASSERT_THAT(sent, testing::Pointwise(testing::NanSensitiveFloatNear(0), expected)) << round;
    ASSERT_TRUE(same_floats(residual, expected_residual)) << round;
  }
}

GRADWIRE_ON_EACH_SIMD_LEVEL(Codecs);

TEST(TwoBit, CarriesSmallGradientsOverUntilTheyReachTheThreshold) {
  Blocks codec("2bit:0.5", 1);
  float residual = 0;
  Values sent;
  for (const float gradient : {0.4F, 0.2F, 0.2F, 0.5F}) {
    sent.push_back(codec.decode({codec.encode({gradient}, &residual)})[0]);
  }
  EXPECT_THAT(sent, ElementsAre(0, 0.5, 0, 0.5));
}

TEST(TopK, GivesTiesToTheLowerIndex) {
  Blocks codec("topk:0.5", 6);
  EXPECT_THAT(codec.decode({codec.encode({0.5, -1, 1, 1, -3, -1})}),
              ElementsAre(0, -1, 1, 0, -3, 0));
}

TEST(TopK, CountsByTheDecimalRatio) {
  for (std::size_t permille = 1; permille <= 1000; ++permille) {
    for (const std::size_t count : {0UL, 1UL, 100UL, 999UL, 1000UL, 3001UL, (1UL << 33) + 1}) {
      ASSERT_EQ(top_k_count(static_cast<double>(permille) / 1000, count),
                divide_up(permille * count, 1000));
    }
  }
  EXPECT_EQ(top_k_count(1e-300, 5), 1);
}

TEST(TopK, ItsEstimateLetsALittleMoreThanKThroughEvenIfColumnsDiffer) {
  Random random(9);
  Values values = normal_values(random, 1 << 20);
  for (std::size_t i = 0; i < values.size(); i += 128) values[i] *= 10;
  const std::uint32_t estimate = estimate_least_magnitude(gradient_of(values), 10000);
  const auto passed =
      std::ranges::count_if(values, [&](float x) { return magnitude_bits(x) >= estimate; });
  EXPECT_GE(passed, 10000);
  EXPECT_LE(passed, 20000);
}

TEST(SparseBlocks, TakeSixBytesAnEntryAndNeverMoreThanDense) {
  constexpr std::size_t kCount = 300;
  Blocks codec("threshold:0.5", kCount);
  Values gradient(kCount);
  for (std::size_t entries = 1; entries <= kCount; ++entries) {
    gradient[entries * 7 % kCount] = static_cast<float>(entries);
    const Block block = codec.encode(gradient);
    ASSERT_EQ(block.size(), kBlockHeaderBytes + std::min(4 + 6 * entries, 4 * kCount));
    ASSERT_EQ(codec.decode({block}), gradient);
    ASSERT_EQ(codec.conclude({block, block}, 2).size(), block.size());
  }
}

TEST(SparseBlocks, TakeTheShorterFormWhereverTheirEntriesLie) {
  constexpr std::size_t kCount = 2 * kSegmentElements + 5;
  Blocks codec("threshold:0.5", kCount);
  for (const std::size_t entries : {kCount / 2, kCount * 2 / 3 - 3, kCount * 2 / 3, kCount - 1}) {
    Values gradient(kCount);
    std::iota(gradient.data(), gradient.data() + entries, 1.0F);
    for (const char* where : {"first", "last"}) {
      const Block block = codec.encode(gradient);
      EXPECT_EQ(block.size(), kBlockHeaderBytes + std::min(12 + 6 * entries, 4 * kCount)) << where;
      EXPECT_TRUE(same_floats(codec.decode({block}), gradient)) << where;
      std::ranges::reverse(gradient);
    }
  }
}

TEST(HalfCodecs, AverageBeforeTheyRoundAndReturnInTwoBytesAnElement) {
  Blocks codec("fp16", 1);
  const Block large = codec.encode({60000});
  const Block mean = codec.conclude({codec.merge({large, large}, 2), large}, 3, {.divisor = 3});
  EXPECT_EQ(mean.size(), kBlockHeaderBytes + 2);
  EXPECT_THAT(codec.decode({mean}), ElementsAre(60000));
}

}  // namespace
}  // namespace gradwire

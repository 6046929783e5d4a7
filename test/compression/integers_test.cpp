// Holds the integer codecs to the plain reference, bit for bit, on every SIMD level.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include "gradwire/error.hpp"
#include "test/common/simd_levels.hpp"
#include "test/compression/blocks.hpp"

namespace gradwire {
namespace {

constexpr std::array kSpecs = {"int8", "int4", "int2"};

testing::AssertionResult same_floats(const Values& actual, const Values& expected) {
  return same_bits(std::as_bytes(std::span(actual)), std::as_bytes(std::span(expected)),
                   DType::kFloat32);
}

/// Groups of very different sizes, some of them zero, one-sided, tied or not finite.
Values varied_values(Random& random, std::size_t count, DType dtype) {
  Values values = normal_values(random, count);
  std::size_t shape = 0;
  for (std::size_t i = 0; i < count; ++i) {
    if (i % 64 == 0) shape = random.below(9);
    float& value = values[i];
    if (shape == 0) value *= 0;
    if (shape == 1) value = std::abs(value);
    if (shape == 2) value = std::round(value) / 2;
    if (shape == 3) value *= 1e-37F;
    if (shape == 4 && random.below(40) == 0) value = random.extreme();
    value = reference::round_to(dtype, value);
  }
  return values;
}

using Integers = OnEachSimdLevel;

TEST_P(Integers, MatchTheReferenceAtAnyLengthAndAlignmentAndAnyCutBetweenGroups) {
  std::uint64_t seed = 0;
  for (const char* spec : {"int8", "int4", "int2", "int4,error_feedback=false"}) {
    const Compression compression = Compression::parse(spec);
    for (const std::size_t count : {0, 1, 17, 63, 64, 65, 129, 2047, 2048, 2049, 9001}) {
      SCOPED_TRACE(fmt::format("{} of {} elements, seed {}", spec, count, ++seed));
      Random random(seed);
      const DType dtype = random.among({DType::kFloat32, DType::kFloat16, DType::kBFloat16});
      const float prescale = random.among({1.0F, 0.3F, -2.0F});
      const Finish finish{random.among({1, 3}), random.among({1.0F, -1.7F})};
      Values residual(compression.keeps_residual() ? count : 0);
      Values expected_residual = residual;
      for (int step = 0; step < 3; ++step) {
        const Values values = varied_values(random, count, dtype);
        const Values other = varied_values(random, count, DType::kFloat32);
        Values none;
        const Values own = reference::send(compression, values, expected_residual, prescale);
        const Values sum = reference::rounded_sum(
            compression, {own, reference::send(compression, other, none)}, expected_residual);
        const Block expected =
            to_bytes(reference::result(compression, {{sum}}, finish, dtype), dtype);

        // Every other step writes its residual elsewhere.
        const Values before = residual;
        if (step == 1) std::ranges::fill(residual, 77);
        float* const after = residual.empty() ? nullptr : residual.data();
        ShiftedBytes gradient(to_bytes(values, dtype), random.below(64));
        const auto encoder = make_codec(compression)
                                 ->start({gradient.data(),
                                          dtype,
                                          count,
                                          prescale,
                                          {step == 1 && after ? before.data() : after, after}});
        const std::size_t cut = random.below(count / 64 + 1) * 64;
        for (const auto& [first, end] : {std::pair{cut, count}, std::pair{std::size_t{0}, cut}}) {
          Blocks codec(compression, end - first);
          const Values part(other.data() + first, other.data() + end);
          const Block concluded =
              codec.conclude({codec.encode(*encoder, first), codec.encode(part), codec.zeros()}, 3,
                             finish, after ? after + first : nullptr);
          const std::size_t width = size_of(dtype);
          EXPECT_TRUE(same_bits(codec.decode({concluded}, finish, dtype),
                                ConstBytes(expected).subspan(first * width, (end - first) * width),
                                dtype));
        }
        ASSERT_TRUE(same_floats(residual, expected_residual));
      }
    }
  }
}

TEST_P(Integers, AreWithinHalfAStepAndKeepZeros) {
  Random random(1);
  for (const char* spec : kSpecs) {
    const unsigned levels = 1U << Compression::parse(spec).integer_bits();
    Blocks codec(spec, 64);
    for (int trial = 0; trial < 300; ++trial) {
      Values values = normal_values(random, 64);
      values[7] = 0;
      const Values sent = codec.decode({codec.encode(values)});
      const float largest = std::abs(std::ranges::max(values, {}, [](float x) { return x * x; }));
      for (std::size_t i = 0; i < 64; ++i) {
        ASSERT_NEAR(sent[i], values[i], 1.01 * largest / (levels - 1)) << spec;
      }
      ASSERT_EQ(sent[7], 0);
    }
  }
}

TEST_P(Integers, LoseNothingThoughTheyRoundThreeTimes) {
  constexpr std::size_t kCount = 1003;
  Random random(2);
  for (const char* spec : kSpecs) {
    Blocks codec(spec, kCount);
    std::vector<Values> residuals(3, Values(kCount));
    std::vector<double> owed(kCount);
    for (int step = 0; step < 200; ++step) {
      std::vector<Block> blocks;
      for (Values& residual : residuals) {
        const Values gradient = normal_values(random, kCount);
        for (std::size_t i = 0; i < kCount; ++i) owed[i] += gradient[i];
        blocks.push_back(codec.encode(gradient, residual.data()));
      }
      const Block host = codec.merge({blocks[0], blocks[1]}, 2, residuals[0].data());
      const Values sum =
          codec.decode({codec.conclude({host, blocks[2]}, 3, {}, residuals[2].data())});
      for (std::size_t i = 0; i < kCount; ++i) owed[i] -= sum[i];
    }
    for (std::size_t i = 0; i < kCount; ++i) {
      ASSERT_NEAR(residuals[0][i] + residuals[1][i] + residuals[2][i], owed[i], 1e-3) << spec;
      ASSERT_LT(std::abs(owed[i]), 10) << spec;
    }
  }
}

TEST_P(Integers, AValueThatIsNotFiniteSpoilsItsGroupAndStaysOutOfTheResidual) {
  for (const float wild : {NAN, HUGE_VALF, -HUGE_VALF, 3e38F}) {
    Blocks codec("int4", 130);
    Values values(130, 1);
    values[70] = wild;
    Values residual(130, 0.01F);
    const Block own = codec.encode(values, residual.data());
    const Values sum = codec.decode({codec.conclude({own, own}, 2, {}, residual.data())});
    for (std::size_t i = 0; i < 130; ++i) {
      EXPECT_EQ(std::isnan(sum[i]), i / 64 == 1) << i;
      EXPECT_TRUE(i / 64 == 1 ? residual[i] == 0.01F : std::abs(residual[i]) < 0.1F) << i;
    }
  }
}

TEST(DamagedIntegers, OfAnotherWidthAreRefused) {
  const Block narrow = Blocks("int2", 128).encode(Values(128, 1));
  Block disguised = Blocks("int4", 64).encode(Values(64, 1));
  disguised[1] = narrow[1];
  EXPECT_THROW(Blocks("int4", 128).decode({narrow}), TransportError);
  EXPECT_THROW(Blocks("int4", 64).decode({disguised}), TransportError);
}

GRADWIRE_ON_EACH_SIMD_LEVEL(Integers);

}  // namespace
}  // namespace gradwire

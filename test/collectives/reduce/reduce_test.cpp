// Holds reduce() and the half conversions to plain arithmetic, bit for bit, on every SIMD level.
#include "collectives/reduce/reduce.hpp"

#include <fmt/core.h>

#include "collectives/reduce/copy.hpp"
#include "test/common/buffers.hpp"
#include "test/common/simd_levels.hpp"

namespace gradwire {
namespace {

constexpr std::array kOps = {ReduceOp::kSum, ReduceOp::kAverage, ReduceOp::kMin, ReduceOp::kMax,
                             ReduceOp::kProduct};
constexpr std::array kTypes = {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64,
                               DType::kInt8,    DType::kUInt8,    DType::kInt16,   DType::kInt32,
                               DType::kInt64,   DType::kBool};

using Inputs = std::vector<const std::byte*>;

template <class T>
T load(DType dtype, const std::byte* array, std::size_t index) {
  if constexpr (std::is_same_v<T, float>) return load_float(dtype, array, index);
  T value{};
  std::memcpy(&value, array + index * size_of(dtype), size_of(dtype));
  if constexpr (std::is_integral_v<T>) {
    if (dtype == DType::kBool) return value != 0;
    const std::size_t spare_bits = dtype == DType::kUInt8 ? 0 : 64 - 8 * size_of(dtype);
    return value << spare_bits >> spare_bits;
  }
  return value;
}

template <class T>
T plain_floating(const ReduceStep& step, const Inputs& inputs, std::size_t index) {
  const auto term = [&](const std::byte* input) {
    return static_cast<T>(step.prescale) * load<T>(step.input_type, input, index);
  };
  T result = term(inputs[0]);
  for (const std::byte* input : std::span(inputs).subspan(1)) {
    const T next = term(input);
    if (std::isnan(next)) result = next;
    if (step.op == ReduceOp::kSum || step.op == ReduceOp::kAverage) result += next;
    if (step.op == ReduceOp::kProduct) result *= next;
    if (step.op == ReduceOp::kMin) result = std::min(result, next);
    if (step.op == ReduceOp::kMax) result = std::max(result, next);
  }
  result = static_cast<T>(step.postscale) * (result / static_cast<T>(step.divisor));
  return std::isnan(result) ? std::numeric_limits<T>::quiet_NaN() : result;
}

std::int64_t plain_integer(const ReduceStep& step, const Inputs& inputs, std::size_t index) {
  auto result = load<std::int64_t>(step.input_type, inputs[0], index);
  for (const std::byte* input : std::span(inputs).subspan(1)) {
    const auto next = load<std::int64_t>(step.input_type, input, index);
    const auto wrapping = static_cast<std::uint64_t>(result);
    if (step.op == ReduceOp::kSum || step.op == ReduceOp::kAverage) {
      result = static_cast<std::int64_t>(wrapping + next);
    }
    if (step.op == ReduceOp::kProduct) result = static_cast<std::int64_t>(wrapping * next);
    if (step.op == ReduceOp::kMin) result = std::min(result, next);
    if (step.op == ReduceOp::kMax) result = std::max(result, next);
  }
  const std::int64_t toward_zero = result / step.divisor;
  result = toward_zero * step.divisor > result ? toward_zero - 1 : toward_zero;
  return step.output_type == DType::kBool ? static_cast<std::int64_t>(result != 0) : result;
}

std::vector<std::byte> plain_reduce(const ReduceStep& step, const Inputs& inputs,
                                    std::size_t count) {
  const std::size_t width = size_of(step.output_type);
  std::vector<std::byte> output(count * width);
  for (std::size_t i = 0; i < count; ++i) {
    if (step.input_type == DType::kFloat64) {
      const auto value = plain_floating<double>(step, inputs, i);
      std::memcpy(&output[i * width], &value, width);
    } else if (is_floating(step.input_type)) {
      store_float(plain_floating<float>(step, inputs, i), step.output_type, output.data(), i);
    } else {
      const std::int64_t value = plain_integer(step, inputs, i);
      std::memcpy(&output[i * width], &value, width);
    }
  }
  return output;
}

/// Mostly ordinary values, with some extremes and some arbitrary bits among them.
ShiftedBytes random_input(Random& random, DType dtype, std::size_t count) {
  const std::size_t width = size_of(dtype);
  ShiftedBytes input(count * width, random.below(64));
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint64_t bits = random.below(3) == 0 ? 0 : random.bits();
    std::memcpy(input.data() + i * width, &bits, width);
    if (!is_floating(dtype) || random.below(16) == 0) continue;
    const double value = random.below(16) == 0 ? random.extreme() : random.normal() / 0.7;
    if (dtype == DType::kFloat64) {
      std::memcpy(input.data() + i * width, &value, width);
    } else {
      store_float(static_cast<float>(value), dtype, input.data(), i);
    }
  }
  return input;
}

void check_random_case(Random& random, const ReduceStep& step, std::size_t input_count,
                       std::size_t count) {
  SCOPED_TRACE(fmt::format("{} of {} x {} {} to {}, divisor {}", to_string(step.op), input_count,
                           count, to_string(step.input_type), to_string(step.output_type),
                           step.divisor));
  std::vector<ShiftedBytes> buffers;
  Inputs inputs;
  for (std::size_t i = 0; i < input_count; ++i) {
    inputs.push_back(buffers.emplace_back(random_input(random, step.input_type, count)).data());
  }
  const std::vector<std::byte> expected = plain_reduce(step, inputs, count);

  ShiftedBytes separate(expected.size(), random.below(64));
  ShiftedBytes second(expected.size(), random.below(64));
  const bool in_place = step.input_type == step.output_type && random.below(2) == 0;
  ShiftedBytes& output = in_place ? buffers[random.below(input_count)] : separate;
  const bool twice = random.below(2) == 0;
  gradwire::reduce(step, inputs, count, output.data(), twice ? second.data() : nullptr);
  EXPECT_TRUE(same_bits(output.bytes(), expected, step.output_type));
  EXPECT_TRUE(!twice || same_bits(second.bytes(), expected, step.output_type));
}

/// Rounds to `digits` significant bits by arithmetic on doubles, sharing nothing with half.hpp.
float plain_round(float value, DType half_type) {
  const int digits = half_type == DType::kFloat16 ? 11 : 8;
  const int max_exponent = half_type == DType::kFloat16 ? 15 : 127;
  if (!std::isfinite(value) || value == 0) return value;
  const int spacing = std::max(std::ilogb(value), 1 - max_exponent) - (digits - 1);
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(double{value}, -spacing)), spacing);
  return std::abs(rounded) < std::ldexp(2.0, max_exponent) ? static_cast<float>(rounded)
                                                           : value * HUGE_VALF;
}

std::vector<std::byte> convert(ConstBytes input, DType from, DType to) {
  const std::size_t count = input.size() / size_of(from);
  std::vector<std::byte> output(count * size_of(to));
  gradwire::reduce({.input_type = from, .output_type = to}, Inputs{input.data()}, count,
                   output.data());
  return output;
}

using Reduce = OnEachSimdLevel;

TEST_P(Reduce, RunsOnTheLevelThatTheTestChose) {
  EXPECT_EQ(simd_level(), hwy::TargetName(GetParam()));
}

TEST_P(Reduce, MatchesPlainArithmeticForEveryTypeAndOp) {
  Random random(1);
  for (const DType dtype : kTypes) {
    for (const ReduceOp op : kOps) {
      for (const std::size_t count : {0, 1, 2, 7, 15, 16, 17, 63, 64, 65, 95, 255, 257, 2049}) {
        const DType wide = accumulator_type(dtype, op);
        const ReduceStep step{op,
                              random.among({dtype, wide}),
                              random.among({dtype, wide}),
                              random.among({1.0, 1.0, 0.3, -2.0}),
                              random.among({1.0, 1.0, 1.7}),
                              op == ReduceOp::kAverage ? random.among({1, 2, 3, 7, 8}) : 1};
        check_random_case(random, step, 1 + random.below(5), count);
      }
    }
  }
}

TEST_P(Reduce, AddsAPairAsPlainArithmeticDoes) {
  Random random(5);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    for (const std::int64_t divisor : {1, 2, 3, 8}) {
      for (const std::size_t count : {7, 32, 33, 95, 257, 2049}) {
        check_random_case(random, {ReduceOp::kAverage, dtype, dtype, 1, 1, divisor}, 2, count);
      }
    }
  }
}

TEST_P(Reduce, ARelayEmptiesTheCellAndRefillsIt) {
  constexpr std::size_t kRoom = 512;
  Random random(6);
  for (const CopyTarget destination : {CopyTarget::kCache, CopyTarget::kMemory}) {
    for (const std::size_t shift : {0, 4}) {
      for (const auto& [in, out] :
           {std::pair<long, long>{0, 0}, {0, 130}, {63, 64}, {128, 128}, {70, 449}}) {
        ShiftedBytes from = random_input(random, DType::kUInt8, in);
        ShiftedBytes cell = random_input(random, DType::kUInt8, kRoom);
        alignas(kCacheLineBytes) std::array<std::byte, kRoom> to{};
        std::vector<std::byte> expected_to(kRoom);
        std::copy_n(cell.data(), out, expected_to.data() + shift);
        std::vector<std::byte> expected_cell(cell.data(), cell.data() + kRoom);
        std::ranges::copy(from.bytes(), expected_cell.begin());

        relay_across_cores(from.bytes(), cell.data(), Bytes(to).subspan(shift, out), destination);
        EXPECT_TRUE(same_bits(to, expected_to, DType::kUInt8));
        EXPECT_TRUE(same_bits(cell.bytes(), expected_cell, DType::kUInt8));
      }
    }
  }
}

TEST_P(Reduce, TakesThousandsOfInputs) {
  Random random(2);
  for (const DType dtype : {DType::kInt8, DType::kBool}) {
    check_random_case(random, {ReduceOp::kAverage, dtype, DType::kInt64, 1, 1, 3}, 3000, 70);
  }
  // Ordinary values only: with an extreme one in every column, all sums would be NaN.
  std::vector<float> values(3070);
  std::ranges::generate(values, [&] { return random.normal(); });
  Inputs inputs;
  for (std::size_t i = 0; i < 3000; ++i) inputs.push_back(reinterpret_cast<std::byte*>(&values[i]));
  std::vector<std::byte> output(70 * sizeof(float));
  gradwire::reduce({}, inputs, 70, output.data());
  EXPECT_TRUE(same_bits(output, plain_reduce({}, inputs, 70), DType::kFloat32));
}

TEST_P(Reduce, AnIdentityChangesNothing) {
  Random random(3);
  constexpr std::size_t kCount = 300;
  for (const DType dtype : kTypes) {
    for (const ReduceOp op : kOps) {
      ShiftedBytes input = random_input(random, dtype, kCount);
      ShiftedBytes output(kCount * size_of(dtype), 2);
      fill_identity(op, dtype, kCount, output.data());
      const ReduceStep step{op, dtype, dtype};
      gradwire::reduce(step, Inputs{output.data(), input.data()}, kCount, output.data());
      EXPECT_TRUE(same_bits(output.bytes(), plain_reduce(step, {input.data()}, kCount), dtype))
          << to_string(op) << " of " << to_string(dtype);
    }
  }
}

TEST_P(Reduce, WidensEveryHalfExactly) {
  std::vector<std::uint16_t> halves;
  std::vector<float> values;
  for (int bits = 0; bits < 0x10000; ++bits) {
    const int exponent = bits >> 10 & 31;
    const auto fraction = static_cast<float>(bits & 1023);
    float magnitude =
        std::ldexp(fraction + (exponent > 0 ? 1024.0F : 0), std::max(exponent, 1) - 25);
    if (exponent == 31) magnitude = fraction == 0 ? HUGE_VALF : NAN;
    halves.push_back(static_cast<std::uint16_t>(bits));
    values.push_back(bits < 0x8000 ? magnitude : -magnitude);
    ASSERT_EQ(std::bit_cast<std::uint32_t>(canonical_nan(float16_to_float(halves.back()))),
              std::bit_cast<std::uint32_t>(canonical_nan(values.back())));
  }
  EXPECT_TRUE(same_bits(convert(std::as_bytes(std::span(halves)), DType::kFloat16, DType::kFloat32),
                        to_bytes(values, DType::kFloat32), DType::kFloat32));
}

TEST_P(Reduce, RoundsToTheNearestEvenHalfAtEveryBoundary) {
  // Every float that is a half, or lies halfway between two, with its neighbours.
  std::vector<float> values;
  for (std::uint32_t high = 0; high < 1 << 20; ++high) {
    const std::uint32_t exponent = high >> 11 & 0xff;
    if ((exponent < 100 || exponent > 144) && high % 8 != 0) continue;
    for (const std::uint32_t bits : {(high << 12) - 1, high << 12, (high << 12) + 1}) {
      values.push_back(std::bit_cast<float>(bits));
    }
  }
  for (const DType half_type : {DType::kFloat16, DType::kBFloat16}) {
    std::vector<float> expected = values;
    for (float& value : expected) value = plain_round(value, half_type);
    const auto halves = convert(std::as_bytes(std::span(values)), DType::kFloat32, half_type);
    EXPECT_TRUE(same_bits(halves, to_bytes(values, half_type), half_type));
    EXPECT_TRUE(same_bits(convert(halves, half_type, DType::kFloat32),
                          to_bytes(expected, DType::kFloat32), DType::kFloat32));
  }
}

GRADWIRE_ON_EACH_SIMD_LEVEL(Reduce);

}  // namespace
}  // namespace gradwire

// The benchmark's flags, sweeps and checks, which need no job.
#include "bench/harness/flags.hpp"

#include <gmock/gmock.h>

#include "bench/harness/contest.hpp"
#include "bench/workload/elements.hpp"
#include "bench/workload/pattern.hpp"
#include "bench/workload/reference_codec.hpp"
#include "bench/workload/sweep.hpp"
#include "gradwire/error.hpp"

namespace gradwire::bench {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

struct Parsed {
  std::size_t bytes = 8;
  Rules rules;
  double rate = 1;
  bool in_place = false;
  Compression compression;
};

Parsed parse(const std::vector<std::string>& arguments) {
  Parsed parsed;
  Flags flags;
  flags.bytes("minbytes,b", "", parsed.bytes);
  parsed.rules.declare(flags);
  flags.number("rate", "", parsed.rate);
  flags.toggle("in-place", "", parsed.in_place);
  flags.compression(parsed.compression);
  flags.parse(arguments);
  return parsed;
}

TEST(Flags, SetWhatIsGivenAndKeepOtherDefaults) {
  const Parsed parsed =
      parse({"-b", "64k", "-n3", "--rate=2.5", "--in-place", "--compression", "topk:0.1"});
  EXPECT_EQ(parsed.bytes, 65536U);
  EXPECT_EQ(parsed.rules.samples, 3);
  EXPECT_EQ(parsed.rules.warmups, Rules().warmups);
  EXPECT_EQ(parsed.rate, 2.5);
  EXPECT_TRUE(parsed.in_place);
  EXPECT_EQ(parsed.compression.kind, CodecKind::kTopK);
}

TEST(Flags, RefuseBadInputByName) {
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases = {
      {{"-b", "lots"}, "--minbytes (-b): "},
      {{"-b", "0"}, "at least 1 byte"},
      {{"-b"}, "minbytes"},
      {{"-n", "0"}, "--iters (-n): '0' is not a whole number from 1"},
      {{"-n", "2.5"}, "'2.5' is not a whole number"},
      {{"-n", "1e10"}, "'1e10' is not a whole number"},
      {{"-w", "-1"}, "'-1' is not a whole number from 0"},
      {{"-n", "1", "-n", "2"}, "more than once"},
      {{"--rate", "nan"}, "--rate: 'nan'"},
      {{"--compression", "zip"}, "--compression: "},
      {{"--min", "8"}, "'--min'"},
      {{"64M"}, "'64M' belongs to no flag"},
  };
  for (const auto& each : cases) {
    EXPECT_THAT([&] { parse(each.first); }, ThrowsMessage<InvalidArgument>(HasSubstr(each.second)));
  }
}

TEST(Sweep, CountsWholeUnitsOnceEach) {
  EXPECT_THAT(sweep_counts(1, 64, 2, 0, 12), ElementsAre(1, 2, 5));
  EXPECT_THAT(sweep_counts(4, 21, 2, 8, 4), ElementsAre(1, 3, 5));
  EXPECT_THAT(sweep_counts(SIZE_MAX - 1, SIZE_MAX, 2, 0, 1), ElementsAre(SIZE_MAX - 1));
}

TEST(Sweep, TakesTheNamesOfNcclTestsAndOurs) {
  EXPECT_THAT(parse_dtypes("Half"), ElementsAre(DType::kFloat16));
  EXPECT_THAT(parse_dtypes("float64"), ElementsAre(DType::kFloat64));
  EXPECT_THAT(parse_reduce_ops("avg"), ElementsAre(ReduceOp::kAverage));
  EXPECT_THROW(parse_dtypes("complex"), InvalidArgument);
}

TEST(Median, IgnoresOutliersAndOrder) {
  EXPECT_EQ(median({900, 1, 2}), 2);
  EXPECT_EQ(median({4, 900, 1, 2}), 3);
}

TEST(Pattern, NoticesAFlippedBitAnotherRankAndAShift) {
  constexpr std::size_t kCount = 100'000;
  const PatternKey key{.seed = 7, .ranks = 2, .count = kCount};
  const Pattern pattern = Pattern::input(key, 0);
  std::vector<std::byte> data(kCount * sizeof(float));
  pattern.fill(data);
  EXPECT_EQ(pattern.count_wrong(data), 0U);
  EXPECT_EQ(pattern.count_wrong(std::span(data).subspan(40'000 * sizeof(float)), 40'000), 0U);
  EXPECT_GT(pattern.count_wrong(data, 32768), kCount * 9 / 10);
  EXPECT_GT(Pattern::input(key, 1).count_wrong(data), kCount * 9 / 10);
  EXPECT_GT(Pattern::reduced(key).count_wrong(data), kCount * 9 / 10);
  data.back() ^= std::byte{1};
  EXPECT_EQ(pattern.count_wrong(data), 1U);
}

TEST(Elements, RoundAndWrapLikeTheirTypes) {
  EXPECT_EQ(round_to(DType::kInt32, -1.5), -2);
  EXPECT_EQ(round_to(DType::kInt8, 200), -56);
  EXPECT_EQ(round_to(DType::kBFloat16, 257), 256);
  EXPECT_EQ(round_to(DType::kBool, 3), 1);
}

TEST(ReferenceCodec, CarriesTheResidualAndBreaksTiesToTheLowerIndex) {
  std::vector<float> gradient = {0.3F, -1, 1, 0.75F};
  const auto sent = [&](std::string_view spec, int steps) {
    return values_sent(Compression::parse(spec), view(gradient), steps);
  };
  EXPECT_THAT(sent("2bit:0.5", 1), ElementsAre(0, -0.5, 0.5, 0.5));
  EXPECT_THAT(sent("2bit:0.5", 2), ElementsAre(0.5, -0.5, 0.5, 0.5));
  EXPECT_THAT(sent("threshold:1", 2), ElementsAre(0, -1, 1, 1.5));
  EXPECT_THAT(sent("topk:0.25", 1), ElementsAre(0, -1, 0, 0));
  EXPECT_THAT(sent("topk:0.25", 2), ElementsAre(0, 0, 2, 0));
}

}  // namespace
}  // namespace gradwire::bench

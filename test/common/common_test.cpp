#include <gmock/gmock.h>

#include <numeric>

#include "common/rank_set.hpp"
#include "common/wire.hpp"
#include "gradwire/error.hpp"
#include "gradwire/tensor.hpp"

namespace gradwire {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Tensor, CopyFollowsStridesAndLeavesNeighboursAlone) {
  std::vector<std::int32_t> matrix(6);
  std::iota(matrix.begin(), matrix.end(), 0);
  std::vector<std::int32_t> fresh = {10, 11, 12};
  copy(view(fresh), {.data = &matrix[1], .dtype = DType::kInt32, .shape = {3}, .strides = {2}});
  EXPECT_THAT(matrix, ElementsAre(0, 10, 2, 11, 4, 12));

  const TensorView dense = allocate(DType::kInt32, {2, 3});
  copy({.data = &matrix[4], .dtype = DType::kInt32, .shape = {2, 3}, .strides = {1, -2}}, dense);
  const auto values = dense.values<std::int32_t>();
  EXPECT_THAT(std::vector(values.begin(), values.end()), ElementsAre(4, 2, 0, 12, 11, 10));
}

TEST(Tensor, ImpossibleViewsAreRefused) {
  float value = 0;
  EXPECT_THROW(validate({.data = &value, .shape = {-1}}), InvalidArgument);
  EXPECT_THROW(validate({.data = &value, .shape = {1LL << 40, 1LL << 40}}), InvalidArgument);
  EXPECT_THROW(validate({.data = &value, .shape = Shape(65, 1)}), InvalidArgument);
  EXPECT_THROW(validate({.data = &value, .shape = {1}, .strides = {1, 1}}), InvalidArgument);
  EXPECT_THROW(validate({.shape = {1}}), InvalidArgument);
  EXPECT_NO_THROW(validate({.shape = {0, 4}}));
}

TEST(Spelling, UnknownWordsListTheKnownOnes) {
  EXPECT_EQ(parse_dtype(" BFloat16"), DType::kBFloat16);
  EXPECT_THAT([] { parse_reduce_op("mean"); },
              ThrowsMessage<InvalidArgument>(HasSubstr("sum, average, min, max, product")));
}

TEST(RankSet, JoinsAndSplitsRuns) {
  RankSet set = RankSet::all(9) - (RankSet::only(3) | RankSet::only(5) | RankSet::only(6));
  EXPECT_EQ(to_string(set), "ranks 0-2, 4, 7, 8");
  set.insert(3);
  EXPECT_THAT(set.ranks(), ElementsAre(0, 1, 2, 3, 4, 7, 8));
  EXPECT_EQ(to_string(RankSet::all(6) - set), "rank 5");
}

TEST(Wire, ValuesSurviveAndEveryTruncationIsAnError) {
  WireWriter writer;
  writer.number(UINT64_MAX);
  writer.signed_number(INT64_MIN);
  writer.fixed(0.25);
  writer.text("name");
  const auto read = [](ConstBytes bytes) {
    WireReader reader(bytes);
    EXPECT_EQ(reader.number(), UINT64_MAX);
    EXPECT_EQ(reader.signed_number(), INT64_MIN);
    EXPECT_EQ(reader.fixed<double>(), 0.25);
    EXPECT_EQ(reader.text(), "name");
    reader.finish();
  };
  read(writer.bytes());
  for (std::size_t length = 0; length < writer.bytes().size(); ++length) {
    EXPECT_THROW(read(writer.bytes().first(length)), TransportError);
  }
}

}  // namespace
}  // namespace gradwire

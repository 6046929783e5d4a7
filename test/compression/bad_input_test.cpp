// Damaged blocks and bad codec spellings give errors. The sanitizer builds show that the fuzzed
// ones cause no access out of bounds either.
#include <gmock/gmock.h>

#include "compression/format/sparse.hpp"
#include "gradwire/error.hpp"
#include "test/compression/blocks.hpp"

namespace gradwire {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::array kSpecs = {"fp16", "bf16", "2bit", "threshold:0.01", "threshold:2", "topk",
                               "int8", "int4", "int2"};

/// A block from each stage of an allreduce.
std::vector<Block> sample_blocks(Blocks& codec, Random& random, std::size_t count) {
  const Block first = codec.encode(normal_values(random, count));
  const Block merged = codec.merge({first, codec.encode(normal_values(random, count))}, 2);
  return {codec.zeros(), first, merged, codec.conclude({merged, merged}, 4)};
}

/// Changes a few bytes, most often among the first, where the lengths are.
template <class Sequence>
void mutate(Random& random, Sequence& bytes) {
  using Byte = typename Sequence::value_type;
  for (std::size_t edits = 1 + random.below(3); edits > 0 && !bytes.empty(); --edits) {
    const std::size_t at =
        random.below(random.among({bytes.size(), std::min<std::size_t>(bytes.size(), 16)}));
    const auto other = static_cast<Byte>(random.among<std::uint64_t>(
        {0, 0xff, random.bits(), static_cast<std::uint64_t>(bytes[at]) + 1,
         static_cast<std::uint64_t>(bytes[random.below(bytes.size())])}));
    const std::size_t edit = random.below(8);
    const auto place = bytes.begin() + static_cast<std::ptrdiff_t>(at);
    if (edit == 0) {
      bytes.erase(place);
    } else if (edit == 1) {
      bytes.insert(place, other);
    } else {
      *place = other;
    }
  }
}

TEST(DamagedBlocks, OfAnyOtherLengthAreRefused) {
  Random random(1);
  for (const char* spec : kSpecs) {
    Blocks codec(spec, 70);
    for (const Block& whole : sample_blocks(codec, random, 70)) {
      for (std::size_t length = 0; length < whole.size() + 20; ++length) {
        if (length == whole.size()) continue;
        Block block = whole;
        block.resize(length);
        EXPECT_THROW(codec.decode({block}), TransportError) << spec;
        EXPECT_THROW(codec.merge({codec.zeros(), block}, 5), TransportError) << spec;
      }
    }
  }
}

TEST(DamagedBlocks, FromAnotherKindOfCodecAreRefused) {
  const Values values(70, 1);
  EXPECT_THROW(Blocks("topk", 70).decode({Blocks("2bit", 70).encode(values)}), TransportError);
  EXPECT_THROW(Blocks("2bit", 70).decode({Blocks("fp16", 70).encode(values)}), TransportError);
  EXPECT_THROW(Blocks("fp16", 70).decode({Blocks("topk", 70).encode(values)}), TransportError);
}

TEST(DamagedBlocks, WithPositionsOutOfOrderOrRangeAreRefused) {
  Blocks codec("threshold", 70);
  Values values(70);
  values[5] = values[9] = 1;
  const Block good = codec.encode(values);
  const std::size_t second_position = EntriesLayout(70, 2).positions + 2;
  for (const int position : {4, 5, 70}) {
    Block block = good;
    block[second_position] = static_cast<std::byte>(position);
    EXPECT_THROW(codec.decode({block}), TransportError) << position;
  }
}

TEST(DamagedBlocks, ThatClaimMoreRanksThanThereIsRoomForAreRefused) {
  Blocks codec("2bit", 70);
  const Block one = codec.encode(Values(70, 1));
  EXPECT_THROW(codec.merge({codec.merge({one, one, one}, 3), one}, 3), TransportError);
}

TEST(DamagedBlocks, AreRefusedOrReadAlikeByEveryMethod) {
  Random random(2);
  for (const char* spec : kSpecs) {
    int refused = 0;
    int accepted = 0;
    for (const std::size_t count : {1UL, 70UL, 2500UL, kSegmentElements + 70}) {
      Blocks codec(spec, count);
      const std::vector<Block> samples = sample_blocks(codec, random, count);
      for (int round = 0; round < (count > kSegmentElements ? 100 : 1500); ++round) {
        std::vector<Block> blocks = {samples[random.below(4)], samples[random.below(3)]};
        mutate(random, blocks[0]);
        Block direct;
        try {
          direct = codec.decode(blocks, {}, DType::kFloat32);
        } catch (const TransportError&) {
          EXPECT_THROW(codec.conclude(blocks, 1 << 20), TransportError) << spec;
          ++refused;
          continue;
        }
        const Block concluded = codec.conclude(blocks, 1 << 20);
        if (const unsigned bits = Compression::parse(spec).integer_bits()) {
          const Values rounded = reference::to_levels(codec.decode(blocks), bits);
          direct = to_bytes(reference::result({}, {{rounded}}, {}), DType::kFloat32);
        }
        ASSERT_TRUE(
            same_bits(codec.decode({concluded}, {}, DType::kFloat32), direct, DType::kFloat32))
            << spec;
        ++accepted;
      }
    }
    EXPECT_GT(refused, 1000) << spec;
    EXPECT_GT(accepted, 100) << spec;
  }
}

TEST(Spellings, AreReadWithTheirDefaults) {
  EXPECT_EQ(Compression::parse("none"), Compression{});
  EXPECT_EQ(Compression::parse("BF16"), Compression{CodecKind::kBf16});
  EXPECT_EQ(Compression::parse("2bit"), (Compression{CodecKind::kTwoBit, 0.5}));
  EXPECT_EQ(Compression::parse("threshold"), (Compression{CodecKind::kThreshold, 0.05}));
  EXPECT_EQ(Compression::parse("topk"), (Compression{CodecKind::kTopK, 0.01}));
  EXPECT_EQ(Compression::parse(" TopK : 1e-3, error_feedback = False "),
            (Compression{CodecKind::kTopK, 0.001, false}));
  EXPECT_EQ(to_string(Compression::parse("2bit,error_feedback=false")),
            "2bit:0.5,error_feedback=false");
  EXPECT_EQ(to_string(Compression::parse("INT4, error_feedback=false")),
            "int4,error_feedback=false");
}

TEST(Spellings, ThatAreWrongAreRefusedWithWhatIsSupported) {
  for (const char* spec : {"",
                           "1bit",
                           "int3",
                           "int4:64",
                           "2bit:",
                           "2bit:0",
                           "2bit:-1",
                           "2bit:nan",
                           "2bit:inf",
                           "2bit:1e-60",
                           "2bit:1e60",
                           "2bit:0.5x",
                           "threshold:0",
                           "topk:0",
                           "topk:1.01",
                           "topk:nan",
                           "topk:0.1:2",
                           "fp16:1",
                           "fp16,error_feedback=true",
                           "none:0",
                           "topk,",
                           "topk,feedback=false",
                           "topk,error_feedback=maybe"}) {
    EXPECT_THAT([&] { Compression::parse(spec); },
                ThrowsMessage<InvalidArgument>(AllOf(HasSubstr(spec), HasSubstr("topk[:R]"))));
  }
  EXPECT_THROW(validate({CodecKind::kThreshold, NAN}), InvalidArgument);
  EXPECT_THROW(validate({CodecKind::kFp16, 1}), InvalidArgument);
  EXPECT_THROW(validate({static_cast<CodecKind>(99)}), InvalidArgument);
  EXPECT_THROW(make_codec({CodecKind::kTopK, 2}), InvalidArgument);
  EXPECT_THROW(make_codec({}), InvalidArgument);
}

TEST(Spellings, ThatAreFuzzedAreRefusedOrReadBack) {
  Random random(3);
  int accepted = 0;
  for (int round = 0; round < 20000; ++round) {
    std::string spec =
        random.among({"fp16", "2bit:0.125", "threshold:1.5e-10", "topk:0.01,error_feedback=false"});
    mutate(random, spec);
    Compression compression;
    try {
      compression = Compression::parse(spec);
    } catch (const InvalidArgument&) {
      continue;
    }
    ASSERT_EQ(Compression::parse(to_string(compression)), compression) << spec;
    ++accepted;
  }
  EXPECT_GT(accepted, 500);
}

}  // namespace
}  // namespace gradwire

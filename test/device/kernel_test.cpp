// The GPU's codecs against the CPU's, bit for bit. It runs on a real GPU, and on the double, which
// executes the same kernels on the host.

#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "collectives/device/launcher.hpp"
#include "collectives/device/staged_blocks.hpp"
#include "gradwire/error.hpp"
#include "test/device/trainer.hpp"

namespace gradwire::test {
namespace {

using gpu::Queue;
using Block = std::vector<std::byte>;
using Floats = std::vector<float>;

constexpr std::array kFloatTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
constexpr std::array kSpecs = {"int8",          "int4",          "int2",
                               "2bit:0.5",      "fp16",          "bf16",
                               "threshold:2.2", "threshold:0.1", "topk:0.01",
                               "topk:0.8",      "topk:1",        "topk:0.1,error_feedback=false"};

std::byte* address(const TensorView& tensor) { return static_cast<std::byte*>(tensor.data); }
Block bytes_of(const TensorView& tensor) {
  return {address(tensor), address(tensor) + tensor.bytes()};
}

class Kernels : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    trainer_ = std::make_unique<Trainer>(gpu::open_cuda(0));
  }

  gpu::Context& context() { return trainer_->context(); }
  TensorView upload(const TensorView& tensor) { return trainer_->compute(tensor, Queue::kIn); }
  Block download(const TensorView& tensor) { return bytes_of(context().download(tensor)); }

  /// Normal values, values with many ties, or normal values among the awkward ones.
  TensorView random_gradient(DType dtype, std::size_t count) {
    constexpr float kInfinity = std::numeric_limits<float>::infinity();
    const std::array awkward = {0.0F,     -0.0F, 0.5F,      -0.5F,      1e-40F,        6e-8F,
                                65520.0F, 3e38F, kInfinity, -kInfinity, std::nanf("1")};
    const unsigned kind = random_() % 3;
    std::normal_distribution<float> normal;
    TensorView tensor = allocate(dtype, {static_cast<std::int64_t>(count)});
    for (std::size_t i = 0; i < count; ++i) {
      float value = kind == 0 ? std::round(normal(random_)) : normal(random_);
      if (kind == 1 && random_() % 200 == 0) value = awkward.at(random_() % awkward.size());
      store_float(value, dtype, address(tensor), i);
    }
    return tensor;
  }

  std::vector<Range> random_cuts(std::size_t count) {
    std::vector<Range> ranges;
    for (std::size_t offset = 0; offset < count; offset = ranges.back().end()) {
      const std::size_t most = random_() % 3 == 0   ? count
                               : random_() % 2 == 0 ? 100
                                                    : count / 2 + 1;
      ranges.push_back({offset, std::min(count - offset, 1 + random_() % (2 * most))});
    }
    return ranges;
  }

  std::vector<Block> encode_on_gpu(const Compression& compression, const Gradient& gradient,
                                   const std::vector<Range>& ranges) {
    gpu::Source source{gradient};
    std::vector<gpu::Encoding> runs;
    runs.reserve(ranges.size());
    for (const Range range : ranges) runs.push_back({&source, range});
    gpu::StagedBlocks staged(context(), compression, runs);
    while (!staged.advance()) context().wait(context().mark(Queue::kIn));
    std::vector<Block> blocks;
    blocks.reserve(runs.size());
    for (std::size_t i = 0; i < runs.size(); ++i)
      blocks.emplace_back(staged.block(i).begin(), staged.block(i).end());
    return blocks;
  }

  static std::vector<Block> encode_on_cpu(const Codec& codec, const Gradient& gradient,
                                          const std::vector<Range>& ranges) {
    const auto encoder = codec.start(gradient);
    std::vector<Block> blocks;
    for (const Range range : ranges) {
      Block& block = blocks.emplace_back(codec.max_block_bytes(range.count, 1));
      block.resize(encoder->encode(range.offset, range.count, block));
    }
    return blocks;
  }

  void expect_the_cpus_encoding(const Compression& compression, const TensorView& first,
                                int steps) {
    const std::size_t count = first.count();
    Floats residual(count);
    TensorView residual_on_gpu = upload(view(residual));
    for (int step = 0; step < steps; ++step) {
      const TensorView values = step == 0 ? first : random_gradient(first.dtype, count);
      const TensorView on_gpu = upload(values);
      const std::vector<Range> ranges = random_cuts(count);
      const float prescale = step == 1 ? -0.3F : 1;
      const bool keeps = compression.keeps_residual();
      // Every other step writes its residual elsewhere.
      const TensorView before = residual_on_gpu;
      if (keeps && step % 2 == 1) residual_on_gpu = upload(random_gradient(DType::kFloat32, count));
      const Feedback feedback{static_cast<float*>(before.data),
                              static_cast<float*>(residual_on_gpu.data)};
      ASSERT_TRUE(
          encode_on_gpu(
              compression,
              {address(on_gpu), values.dtype, count, prescale, keeps ? feedback : Feedback{}},
              ranges) == encode_on_cpu(*make_codec(compression),
                                       {address(values), values.dtype, count, prescale,
                                        Feedback::in_place(keeps ? residual.data() : nullptr)},
                                       ranges));
      ASSERT_TRUE(download(residual_on_gpu) == bytes_of(view(residual)));
    }
  }

  /// Lays blocks out as a sum on the GPU. The tensor holds them.
  std::pair<TensorView, gpu::Summing> upload_terms(const std::vector<Block>& blocks,
                                                   std::size_t count) {
    const std::size_t frame = gpu::frame_bytes(std::ranges::max(blocks, {}, &Block::size).size());
    std::vector<std::uint8_t> frames(frame * blocks.size());
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      std::memcpy(&frames[i * frame + gpu::kFrameLeadBytes], blocks[i].data(), blocks[i].size());
    }
    const TensorView held = upload(view(frames));
    return {held, {address(held), frame, frame, blocks.size(), count}};
  }

  /// The output begins at an odd element, and the elements around it must stay as they are.
  Block decode_on_gpu(const Compression& compression, const std::vector<Block>& blocks,
                      std::size_t count, Finish finish, DType dtype) {
    const std::size_t margin = (random_() % 2 == 0 ? 8 : 3) * size_of(dtype);
    std::vector<std::uint8_t> around(count * size_of(dtype) + 2 * margin, 7);
    const TensorView output = upload(view(around));
    auto [held, sum] = upload_terms(blocks, count);
    sum.to = address(output) + margin;
    gpu::Coder coder(context(), compression);
    coder.decode(Queue::kIn, {&sum, 1}, finish, dtype);
    const Block got = download(output);
    EXPECT_THAT(std::span(got).first(margin), testing::Each(std::byte{7}));
    EXPECT_THAT(std::span(got).last(margin), testing::Each(std::byte{7}));
    coder.check();
    return {got.data() + margin, got.data() + got.size() - margin};
  }

  Block conclude_on_gpu(const Compression& compression, const std::vector<Block>& blocks,
                        std::size_t count, Finish finish, const TensorView& residual) {
    gpu::Coder coder(context(), compression);
    const auto bytes =
        static_cast<std::int64_t>(coder.frame_bytes_for(count, static_cast<int>(blocks.size())));
    const TensorView frame =
        context().allocate(DType::kUInt8, {bytes}, context().stream(Queue::kIn));
    auto [held, sum] = upload_terms(blocks, count);
    sum.to = address(frame);
    sum.residual = static_cast<float*>(residual.data);
    coder.conclude(Queue::kIn, {&sum, 1}, finish);
    const Block got = download(frame);
    const std::byte* const block = &got[gpu::kFrameLeadBytes];
    return {block, block + gpu::block_bytes(gpu::header_of(block), count)};
  }

  std::vector<Block> blocks_of_ranks(const Codec& codec, std::size_t count, std::size_t ranks) {
    std::vector<Block> blocks;
    while (blocks.size() < ranks) {
      const TensorView values = random_gradient(DType::kFloat32, count);
      blocks.push_back(
          encode_on_cpu(codec, {address(values), values.dtype, count}, {{0, count}})[0]);
    }
    return blocks;
  }

  std::mt19937& random() { return random_; }

 private:
  std::mt19937 random_{std::mt19937::result_type{
      testing::UnitTest::GetInstance()->current_test_info()->line() + 0U}};
  std::unique_ptr<Trainer> trainer_;
};

std::vector<ConstBytes> spans_of(const std::vector<Block>& blocks) {
  return {blocks.begin(), blocks.end()};
}

Block decode_on_cpu(const Codec& codec, const std::vector<Block>& blocks, std::size_t count,
                    Finish finish, DType dtype) {
  Block output(count * size_of(dtype));
  codec.decode(spans_of(blocks), count, finish, dtype, output.data());
  return output;
}

TEST_F(Kernels, EveryCodecWritesTheCpusBlocksAndResiduals) {
  for (const char* spec : kSpecs) {
    for (const std::size_t count : {1, 7, 65, 4096, 4097, 9000, 140001}) {
      const DType dtype = kFloatTypes.at(random()() % 3);
      SCOPED_TRACE(std::string(spec) + " on " + std::to_string(count) + " " +
                   std::string(to_string(dtype)));
      expect_the_cpus_encoding(Compression::parse(spec), random_gradient(dtype, count), 3);
    }
  }
}

TEST_F(Kernels, TopKBreaksTiesByIndexWhenAllAreCandidates) {
  for (const float value : {-1.5F, 0.0F, std::numeric_limits<float>::infinity()}) {
    Floats constant(70000, value);
    expect_the_cpus_encoding(Compression::parse("topk:0.6"), view(constant), 1);
  }
}

TEST_F(Kernels, TopKIsRightWhenItsSampleMisleads) {
  // Thread t samples its own quads of the tiles, so large values are either all there or nowhere.
  constexpr std::size_t kTiles = 64;
  for (const bool is_sampled : {true, false}) {
    Floats values(kTiles * gpu::kTile);
    std::normal_distribution<float> normal;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const std::size_t thread = i % gpu::kRow / gpu::kQuad;
      const bool in_sample = thread / 8 == i / gpu::kTile % 32;
      values[i] = normal(random()) * (in_sample == is_sampled ? 1000.0F : 1.0F);
    }
    expect_the_cpus_encoding(Compression::parse("topk:0.04"), view(values), 1);
  }
}

TEST_F(Kernels, ABlockOfMoreTilesThanOneScanHoldsIsRight) {
  const std::size_t count = gpu::kThreads * kSegmentElements + 5000;
  const Compression compression = Compression::parse("threshold:2.5");
  const TensorView values = random_gradient(DType::kFloat32, count);
  const TensorView on_gpu = upload(values);
  EXPECT_TRUE(encode_on_gpu(compression, {address(on_gpu), values.dtype, count}, {{0, count}}) ==
              encode_on_cpu(*make_codec(compression), {address(values), values.dtype, count},
                            {{0, count}}));
}

TEST_F(Kernels, SumsAndTheirBlocksHaveTheCpusBits) {
  for (const char* spec : kSpecs) {
    const Compression compression = Compression::parse(spec);
    const auto codec = make_codec(compression);
    for (const std::size_t count : {1, 70, 4097, 9000, 67001}) {
      SCOPED_TRACE(std::string(spec) + " on " + std::to_string(count));
      const int ranks = 1 + static_cast<int>(random()() % 9);
      const Finish finish{random()() % 2 == 0 ? ranks : 1, random()() % 2 == 0 ? 1.7F : 1};
      const DType dtype = kFloatTypes.at(random()() % 3);
      std::vector<Block> blocks = blocks_of_ranks(*codec, count, ranks);
      const Block expected = decode_on_cpu(*codec, blocks, count, finish, dtype);
      EXPECT_TRUE(decode_on_gpu(compression, blocks, count, finish, dtype) == expected);

      Block concluded(codec->max_block_bytes(count, ranks));
      Floats residual(count, 0.25F);
      const TensorView residual_on_gpu = upload(view(residual));
      concluded.resize(
          codec->conclude(spans_of(blocks), count, finish, concluded, residual.data()));
      EXPECT_TRUE(conclude_on_gpu(compression, blocks, count, finish, residual_on_gpu) ==
                  concluded);
      EXPECT_TRUE(download(residual_on_gpu) == bytes_of(view(residual)));
      EXPECT_TRUE(decode_on_gpu(compression, {concluded}, count, finish, dtype) ==
                  decode_on_cpu(*codec, {concluded}, count, finish, dtype));

      // A host's merged block, beside that of a rank that has joined.
      std::vector<Block> mixed(2, Block(codec->max_block_bytes(count, ranks)));
      mixed[0].resize(codec->merge(spans_of(blocks), count, mixed[0], nullptr));
      mixed[1].resize(codec->encode_zeros(count, mixed[1]));
      EXPECT_TRUE(decode_on_gpu(compression, mixed, count, finish, dtype) ==
                  decode_on_cpu(*codec, mixed, count, finish, dtype));
    }
  }
}

TEST_F(Kernels, ABlockThatTheCpuRefusesIsRefused) {
  int refused = 0;
  for (int trial = 0; trial < 560; ++trial) {
    const Compression compression = Compression::parse(kSpecs.at(trial % 7));
    const auto codec = make_codec(compression);
    const std::size_t count = 1 + random()() % 5000;
    std::vector<Block> blocks = blocks_of_ranks(*codec, count, 1);
    Block& block = blocks[0];
    block[random()() % (random()() % 2 == 0 ? 12 : block.size()) % block.size()] ^=
        std::byte(1 << random()() % 8);
    // A wrong length is caught on the host, before the upload.
    if (gpu::block_bytes(gpu::header_of(block.data()), count) != block.size()) continue;
    try {
      const Block expected = decode_on_cpu(*codec, blocks, count, {}, DType::kFloat32);
      EXPECT_TRUE(decode_on_gpu(compression, blocks, count, {}, DType::kFloat32) == expected);
    } catch (const TransportError&) {
      ++refused;
      EXPECT_THROW(decode_on_cpu(*codec, blocks, count, {}, DType::kFloat32), TransportError);
      EXPECT_THROW(decode_on_gpu(compression, blocks, count, {}, DType::kFloat32), TransportError);
    }
  }
  EXPECT_GT(refused, 10);
}

TEST_F(Kernels, MoreTensorsThanOneBatchHoldsArePackedInOrder) {
  const TensorView values = random_gradient(DType::kFloat16, 60000);
  const TensorView from = upload(values);
  const TensorView to =
      context().allocate(DType::kFloat32, values.shape, context().stream(Queue::kIn));
  std::vector<gpu::Convert> packs;
  for (std::size_t offset = 0; offset < values.count(); offset += packs.back().count) {
    const std::size_t count =
        std::min(values.count() - offset, random()() % (packs.size() % 50 == 0 ? 5000 : 200));
    packs.push_back({address(from) + 2 * offset, address(to) + 4 * offset, count, from.dtype,
                     to.dtype, 1, 0.3});
  }
  ASSERT_GT(packs.size(), 2 * gpu::Batch<gpu::Convert>::kCapacity);
  launch_all(context(), Queue::kIn, packs);
  Block expected(to.bytes());
  for (std::size_t i = 0; i < values.count(); ++i) {
    store_float(0.3F * load_float(values.dtype, address(values), i), to.dtype, expected.data(), i);
  }
  EXPECT_TRUE(download(to) == expected);
}

}  // namespace
}  // namespace gradwire::test

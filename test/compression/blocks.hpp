// Calls a codec's methods with buffers of exactly the size that it asks for, at odd addresses.
#pragma once

#include "compression/codec.hpp"
#include "test/common/buffers.hpp"
#include "test/compression/reference.hpp"

namespace gradwire {

using Block = std::vector<std::byte>;
using reference::Values;

inline Gradient gradient_of(const Values& values, float* residual = nullptr) {
  return {std::as_bytes(std::span(values)).data(), DType::kFloat32, values.size(), 1,
          Feedback::in_place(residual)};
}

inline Values normal_values(Random& random, std::size_t count) {
  Values values(count);
  for (float& value : values) value = random.normal();
  return values;
}

/// A codec, for runs of one length.
class Blocks {
 public:
  Blocks(const Compression& compression, std::size_t count)
      : codec_(make_codec(compression)), count_(count) {}
  Blocks(std::string_view spec, std::size_t count) : Blocks(Compression::parse(spec), count) {}

  Block encode(Encoder& encoder, std::size_t offset) {
    return write(1, [&](Bytes room) { return encoder.encode(offset, count_, room); });
  }
  Block encode(const Values& values, float* residual = nullptr) {
    return encode(*codec_->start(gradient_of(values, residual)), 0);
  }
  Block zeros() {
    return write(1, [&](Bytes room) { return codec_->encode_zeros(count_, room); });
  }
  Block merge(const std::vector<Block>& blocks, int ranks, float* residual = nullptr) {
    return write(ranks,
                 [&](Bytes room) { return codec_->merge(place(blocks), count_, room, residual); });
  }
  Block conclude(const std::vector<Block>& blocks, int ranks, Finish finish = {},
                 float* residual = nullptr) {
    return write(ranks, [&](Bytes room) {
      return codec_->conclude(place(blocks), count_, finish, room, residual);
    });
  }
  Block decode(const std::vector<Block>& blocks, Finish finish, DType dtype) {
    ShiftedBytes output(count_ * size_of(dtype), next_shift());
    codec_->decode(place(blocks), count_, finish, dtype, output.data());
    return {output.bytes().begin(), output.bytes().end()};
  }
  Values decode(const std::vector<Block>& blocks) {
    Values values(count_);
    std::ranges::copy(decode(blocks, {}, DType::kFloat32),
                      std::as_writable_bytes(std::span(values)).begin());
    return values;
  }

 private:
  std::size_t next_shift() { return shift_ = (shift_ + 7) % 64; }

  std::vector<ConstBytes> place(const std::vector<Block>& blocks) {
    placed_.clear();
    std::vector<ConstBytes> spans;
    spans.reserve(blocks.size());
    for (const Block& block : blocks) {
      spans.emplace_back(placed_.emplace_back(block, next_shift()).bytes());
    }
    return spans;
  }

  template <class Writer>
  Block write(int ranks, const Writer& writer) {
    ShiftedBytes room(codec_->max_block_bytes(count_, ranks), next_shift());
    const std::size_t length = writer(room.bytes());
    EXPECT_LE(length, room.bytes().size());
    return {room.data(), room.data() + length};
  }

  std::unique_ptr<Codec> codec_;
  std::size_t count_;
  std::size_t shift_ = 0;
  std::vector<ShiftedBytes> placed_;
};

}  // namespace gradwire

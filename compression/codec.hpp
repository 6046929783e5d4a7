// What the collectives and the store see of a codec. A block is the encoded form of a run of
// elements: one rank's values, or the sum of several ranks'. Its length in elements travels
// outside it, and it may lie at any address.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "common/memory.hpp"
#include "gradwire/compression.hpp"
#include "gradwire/dtype.hpp"

namespace gradwire {

/// Error feedback: encoding reads what was held back so far, and writes all that is held back now.
/// Both have the gradient's length, and are one array or lie apart.
struct Feedback {
  /// Null stands for zeros.
  const float* before = nullptr;
  /// Null if nothing is to be kept.
  float* after = nullptr;

  static Feedback in_place(float* residual) { return {residual, residual}; }
};

/// One rank's whole tensor. The codec sees x = residual + prescale * data, in float32.
struct Gradient {
  const std::byte* data = nullptr;
  /// float32, float16 or bfloat16.
  DType dtype = DType::kFloat32;
  std::size_t count = 0;
  float prescale = 1;
  Feedback residual{};
};

/// Turns the sum over all ranks into the result: postscale * (sum / divisor).
struct Finish {
  std::int64_t divisor = 1;
  float postscale = 1;
};

/// Encodes one gradient, piece by piece.
class Encoder {
 public:
  virtual ~Encoder() = default;

  /// Writes the block of elements [offset, offset + count) to `block`, which has room for
  /// max_block_bytes(count, 1), and returns its length. Each element is encoded once, in runs of
  /// any length and order; the caller may overwrite a run's gradient as soon as it is encoded.
  virtual std::size_t encode(std::size_t offset, std::size_t count, Bytes block) = 0;
};

/// Stateless. Methods that read blocks throw TransportError for a truncated or corrupt one. They
/// add blocks left to right, and give the same bits however a tensor was cut into blocks, if the
/// cuts fall on multiples of 64 elements.
///
/// The integer codecs round each sum that travels on. What that leaves is added to `residual`: this
/// rank's for those elements, which it must have encoded already. If that is null, it is lost.
class Codec {
 public:
  virtual ~Codec() = default;

  /// May read the whole gradient, as top-k must.
  [[nodiscard]] virtual std::unique_ptr<Encoder> start(const Gradient& gradient) const = 0;

  /// The room that any block of `count` elements from up to `ranks` ranks needs.
  [[nodiscard]] virtual std::size_t max_block_bytes(std::size_t count, int ranks) const = 0;

  /// The bits that an element is expected to take in one rank's block. It sizes slices.
  [[nodiscard]] virtual double typical_bits() const = 0;

  /// Writes the block of a rank that has nothing to add, and returns its length.
  [[nodiscard]] virtual std::size_t encode_zeros(std::size_t count, Bytes block) const = 0;

  /// Writes the sum of `blocks` as a block for a later merge, conclude or decode.
  [[nodiscard]] virtual std::size_t merge(std::span<const ConstBytes> blocks, std::size_t count,
                                          Bytes merged, float* residual) const = 0;

  /// Writes the sum of `blocks`, which cover all ranks, as the block for the way back.
  [[nodiscard]] virtual std::size_t conclude(std::span<const ConstBytes> blocks, std::size_t count,
                                             Finish finish, Bytes concluded,
                                             float* residual) const = 0;

  /// Writes the finished sum of `blocks` to `output` as `dtype`. They are either one concluded
  /// block or what conclude would take: with the same `finish`, both give the same bits, unless
  /// conclude rounds.
  virtual void decode(std::span<const ConstBytes> blocks, std::size_t count, Finish finish,
                      DType dtype, std::byte* output) const = 0;
};

/// `compression` is valid and enabled.
std::unique_ptr<Codec> make_codec(const Compression& compression);

}  // namespace gradwire

#include "compression/codec.hpp"

#include "compression/cpu/codecs.hpp"
#include "gradwire/error.hpp"

namespace gradwire {

std::unique_ptr<Codec> make_codec(const Compression& compression) {
  validate(compression);
  switch (compression.kind) {
    case CodecKind::kFp16:
      return make_half_codec(DType::kFloat16);
    case CodecKind::kBf16:
      return make_half_codec(DType::kBFloat16);
    case CodecKind::kTwoBit:
      return make_two_bit_codec(static_cast<float>(compression.parameter));
    case CodecKind::kThreshold:
      return make_threshold_codec(static_cast<float>(compression.parameter));
    case CodecKind::kTopK:
      return make_top_k_codec(compression.parameter);
    case CodecKind::kInt8:
    case CodecKind::kInt4:
    case CodecKind::kInt2:
      return make_integer_codec(compression.integer_bits());
    case CodecKind::kNone:
      break;
  }
  throw InvalidArgument("compression \"none\" has no codec");
}

}  // namespace gradwire

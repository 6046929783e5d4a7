// Which codec a gradient travels in, and the residuals that error feedback keeps.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace gradwire {

enum class CodecKind : std::uint8_t {
  kNone,
  kFp16,
  kBf16,
  kTwoBit,
  kThreshold,
  kTopK,
  kInt8,
  kInt4,
  kInt2
};
inline constexpr CodecKind kLastCodecKind = CodecKind::kInt2;

struct Compression {
  CodecKind kind = CodecKind::kNone;
  /// The threshold of kTwoBit and kThreshold, or the ratio of kTopK.
  double parameter = 0;
  /// Whether what is not sent is kept and added to the next gradient of the same name.
  bool error_feedback = true;

  /// Reads "none", "fp16", "bf16", "int8", "int4", "int2", "2bit[:T]", "threshold[:T]" or
  /// "topk[:R]". All from "int8" on may end in ",error_feedback=false". Throws InvalidArgument with
  /// what is supported.
  static Compression parse(std::string_view spec);

  [[nodiscard]] bool enabled() const { return kind != CodecKind::kNone; }
  [[nodiscard]] bool keeps_residual() const {
    return error_feedback && enabled() && kind != CodecKind::kFp16 && kind != CodecKind::kBf16;
  }
  /// The width of an integer codec, and zero for any other.
  [[nodiscard]] unsigned integer_bits() const {
    if (kind == CodecKind::kInt8) return 8;
    if (kind == CodecKind::kInt4) return 4;
    return kind == CodecKind::kInt2 ? 2 : 0;
  }
  bool operator==(const Compression&) const = default;
};

/// Throws InvalidArgument for a parameter outside the codec's range.
void validate(const Compression& compression);

/// The spelling that Compression::parse reads back.
std::string to_string(const Compression& compression);

/// One rank's residuals, by tensor name.
using CompressionState = std::map<std::string, std::vector<float>>;

}  // namespace gradwire

// Which codec a gradient travels in, and the residuals that error feedback keeps.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace gradwire {

enum class CodecKind : std::uint8_t { kNone, kFp16, kBf16, kTwoBit, kThreshold, kTopK };

struct Compression {
  CodecKind kind = CodecKind::kNone;
  /// The threshold of kTwoBit and kThreshold, or the ratio of kTopK.
  double parameter = 0;
  /// Whether what is not sent is kept and added to the next gradient of the same name.
  bool error_feedback = true;

  /// Reads "none", "fp16", "bf16", "2bit[:T]", "threshold[:T]" or "topk[:R]". The last three may
  /// end in ",error_feedback=false". Throws InvalidArgument with what is supported.
  static Compression parse(std::string_view spec);

  [[nodiscard]] bool enabled() const { return kind != CodecKind::kNone; }
  [[nodiscard]] bool keeps_residual() const {
    return error_feedback && (kind == CodecKind::kTwoBit || kind == CodecKind::kThreshold ||
                              kind == CodecKind::kTopK);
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

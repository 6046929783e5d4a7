#include "bench/workload/reference_codec.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

#include "bench/workload/elements.hpp"
#include "compression/format/sparse.hpp"

namespace gradwire::bench {
namespace {

void keep_largest(std::vector<float>& values, double ratio) {
  const auto kept = static_cast<std::ptrdiff_t>(top_k_count(ratio, values.size()));
  if (kept == 0) return;
  std::vector<float> magnitudes = values;
  for (float& magnitude : magnitudes) magnitude = std::abs(magnitude);
  const auto end = magnitudes.begin() + kept;
  std::nth_element(magnitudes.begin(), end - 1, magnitudes.end(), std::greater());
  const float cutoff = *(end - 1);
  auto ties_left = std::count(magnitudes.begin(), end, cutoff);
  for (float& value : values) {
    if (std::abs(value) < cutoff || (std::abs(value) == cutoff && ties_left-- <= 0)) value = 0;
  }
}

float sent_value(CodecKind kind, float threshold, float value) {
  switch (kind) {
    case CodecKind::kFp16:
      return static_cast<float>(round_to(DType::kFloat16, value));
    case CodecKind::kBf16:
      return static_cast<float>(round_to(DType::kBFloat16, value));
    case CodecKind::kTwoBit:
      return std::abs(value) >= threshold ? std::copysign(threshold, value) : 0;
    case CodecKind::kThreshold:
      return std::abs(value) >= threshold ? value : 0;
    default:
      return value;
  }
}

}  // namespace

std::vector<float> values_sent(const Compression& compression, const TensorView& gradient,
                               int steps) {
  const std::size_t count = gradient.count();
  const auto threshold = static_cast<float>(compression.parameter);
  std::vector<float> residual(count);
  std::vector<float> sent(count);
  for (int step = 0; step < (compression.keeps_residual() ? steps : 1); ++step) {
    for (std::size_t i = 0; i < count; ++i) {
      residual[i] += static_cast<float>(load_element(gradient.dtype, gradient.data, i));
      sent[i] = sent_value(compression.kind, threshold, residual[i]);
    }
    if (compression.kind == CodecKind::kTopK) keep_largest(sent, compression.parameter);
    for (std::size_t i = 0; i < count; ++i) residual[i] -= sent[i];
  }
  return sent;
}

}  // namespace gradwire::bench

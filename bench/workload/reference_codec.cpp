#include "bench/workload/reference_codec.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

#include "bench/workload/elements.hpp"
#include "compression/format/integers.hpp"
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

void round_groups(std::vector<float>& values, unsigned bits) {
  for (std::size_t first = 0; first < values.size(); first += kScaleGroup) {
    const auto group =
        std::span(values).subspan(first, std::min(kScaleGroup, values.size() - first));
    const auto [low, high] = std::ranges::minmax(group);
    const float scale =
        bfloat16_to_float(group_scale(std::min(low, 0.0F), std::max(high, 0.0F), bits));
    for (float& value : group) value = level_of(value, inverse_of_scale(scale), bits) * scale;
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
    if (const unsigned bits = compression.integer_bits()) round_groups(sent, bits);
    for (std::size_t i = 0; i < count; ++i) residual[i] -= sent[i];
  }
  return sent;
}

double rounding_of_sums(const Compression& compression, int ranks) {
  // Six standard deviations of what three roundings and their residuals make of normal values.
  const unsigned bits = compression.integer_bits();
  return bits == 0 || ranks <= 2 ? 0 : std::ldexp(24 * std::sqrt(ranks), -static_cast<int>(bits));
}

}  // namespace gradwire::bench

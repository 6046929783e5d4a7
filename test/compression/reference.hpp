// What each codec should compute, written for plainness: whole tensors, no blocks, a full sort.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "common/half.hpp"
#include "compression/codec.hpp"

namespace gradwire::reference {

using Values = std::vector<float>;

inline float round_to(DType dtype, float value) {
  std::array<std::byte, sizeof value> rounded{};
  store_float(value, dtype, rounded.data(), 0);
  return load_float(dtype, rounded.data(), 0);
}

/// The type that a codec's values are rounded to.
inline DType precision_of(const Compression& compression) {
  if (compression.kind == CodecKind::kFp16) return DType::kFloat16;
  return compression.kind == CodecKind::kBf16 ? DType::kBFloat16 : DType::kFloat32;
}

/// `ratio` has at most nine decimal places.
inline Values top_k(const Values& x, double ratio) {
  constexpr std::size_t kBillion = 1'000'000'000;
  const std::size_t k = divide_up(std::llround(ratio * kBillion) * x.size(), kBillion);
  const auto size = [&](std::size_t i) { return std::isnan(x[i]) ? HUGE_VALF : std::abs(x[i]); };
  std::vector<std::size_t> order(x.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return size(a) > size(b); });
  Values sent(x.size());
  for (const std::size_t i : std::span(order).first(k)) sent[i] = x[i];
  return sent;
}

/// `x` on the levels of an integer codec. A group that is not finite is NaN throughout.
inline Values to_levels(Values x, unsigned bits) {
  const auto half = static_cast<float>(1 << (bits - 1));
  for (std::size_t first = 0; first < x.size(); first += 64) {
    const auto group = std::span(x).subspan(first, std::min<std::size_t>(64, x.size() - first));
    if (!std::ranges::all_of(group, [](float value) { return std::abs(value) <= 0x1p124F; })) {
      std::ranges::fill(group, NAN);
      continue;
    }
    const float up = std::max(std::ranges::max(group), 0.0F);
    const float down = std::max(-std::ranges::min(group), 0.0F);
    const float least = std::max(std::max(up, down) / half, std::min(up, down) / (half - 0.5F));
    float step = round_to(DType::kBFloat16, least);
    if (step < least) step = std::bit_cast<float>(std::bit_cast<std::uint32_t>(step) + 0x10000);
    const float scale = up > down ? -step : step;
    for (float& value : group) {
      const bool is_tiny = least < std::numeric_limits<float>::min();
      value = is_tiny ? 0 : std::min(std::nearbyint(value * (1 / scale)), half - 1) * scale;
    }
  }
  return x;
}

/// The sum of `terms` as an integer codec passes it on. `residual`, unless empty, takes the rest.
inline Values rounded_sum(const Compression& compression, const std::vector<Values>& terms,
                          std::span<float> residual) {
  Values sum(terms[0].size());
  for (const Values& term : terms) std::ranges::transform(sum, term, sum.begin(), std::plus());
  Values rounded = to_levels(sum, compression.integer_bits());
  for (std::size_t i = 0; i < residual.size(); ++i) {
    if (!std::isnan(rounded[i])) residual[i] += sum[i] - rounded[i];
  }
  return rounded;
}

/// s(x), for x = residual + prescale * gradient. `residual` is this rank's, and may start empty.
inline Values send(const Compression& compression, std::span<const float> gradient,
                   Values& residual, float prescale = 1) {
  const bool feeds_back = compression.keeps_residual();
  if (feeds_back) residual.resize(gradient.size());
  Values x(gradient.size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    x[i] = feeds_back ? residual[i] + prescale * gradient[i] : prescale * gradient[i];
  }

  if (const unsigned bits = compression.integer_bits()) {
    Values sent = to_levels(x, bits);
    for (std::size_t i = 0; feeds_back && i < x.size(); ++i) {
      if (!std::isnan(sent[i])) residual[i] = x[i] - sent[i];
    }
    return sent;
  }
  const auto threshold = static_cast<float>(compression.parameter);
  Values sent =
      compression.kind == CodecKind::kTopK ? top_k(x, compression.parameter) : Values(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    if (!std::isfinite(x[i])) {
      sent[i] = compression.kind == CodecKind::kTwoBit ? NAN : x[i];
      continue;
    }
    if (is_half(precision_of(compression))) {
      sent[i] = round_to(precision_of(compression), x[i]);
    } else if (compression.kind != CodecKind::kTopK && std::abs(x[i]) >= threshold) {
      sent[i] = compression.kind == CodecKind::kTwoBit ? std::copysign(threshold, x[i]) : x[i];
    }
    // A zero is never sent, so it stays in the residual with its sign.
    if (feeds_back) residual[i] = sent[i] == 0 ? x[i] : x[i] - sent[i];
  }
  return sent;
}

/// The result of an allreduce, rounded to `dtype`. `hosts` holds what each rank of each host sent.
inline Values result(const Compression& compression, const std::vector<std::vector<Values>>& hosts,
                     Finish finish, DType dtype = DType::kFloat32) {
  // 2-bit values are added as whole numbers, and only then scaled.
  const float unit =
      compression.kind == CodecKind::kTwoBit ? static_cast<float>(compression.parameter) : 1;
  const float zero = is_half(precision_of(compression)) ? -0.0F : 0.0F;
  Values values(hosts[0][0].size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    float sum = zero;
    for (const std::vector<Values>& host : hosts) {
      float host_sum = zero;
      for (const Values& sent : host) host_sum += sent[i] / unit;
      sum += host_sum;
    }
    const float mean = finish.postscale * (sum * unit / static_cast<float>(finish.divisor));
    values[i] = round_to(dtype, round_to(precision_of(compression), mean));
  }
  return values;
}

}  // namespace gradwire::reference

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

/// s(x), for x = residual + prescale * gradient. `residual` is this rank's, and may start empty.
inline Values send(const Compression& compression, std::span<const float> gradient,
                   Values& residual, float prescale = 1) {
  const bool feeds_back = compression.keeps_residual();
  if (feeds_back) residual.resize(gradient.size());
  Values x(gradient.size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    x[i] = feeds_back ? residual[i] + prescale * gradient[i] : prescale * gradient[i];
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

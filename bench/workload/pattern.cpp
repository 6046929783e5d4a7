#include "bench/workload/pattern.hpp"

#include <algorithm>
#include <cstring>

#include "bench/workload/elements.hpp"

namespace gradwire::bench {
namespace {

constexpr std::size_t kPeriod = 32749;

std::uint64_t scramble(std::uint64_t bits) {
  for (int round = 0; round < 3; ++round) bits = (bits ^ (bits >> 31)) * 0x9E3779B97F4A7C15;
  return bits >> 32;
}

double input_value(const PatternKey& key, int rank, std::size_t index) {
  const std::uint64_t random = scramble(key.seed + rank * kPeriod + index);
  if (key.dtype == DType::kBool) {
    // The value that decides the result is rare enough for both results to occur.
    const bool wants_all = key.op == ReduceOp::kMin || key.op == ReduceOp::kProduct;
    return (random % (key.ranks + 1) == 0) != wants_all ? 1 : 0;
  }
  const double sign = key.dtype != DType::kUInt8 && random % 2 == 1 ? -1 : 1;
  if (key.op == ReduceOp::kProduct) {
    constexpr int kRanksThatScale = 8;  // 3^8 is finite and exact in every accumulator
    return sign * static_cast<double>(rank < kRanksThatScale ? 1 + random / 2 % 3 : 1);
  }
  return sign * static_cast<double>(1 + random / 2 % 100);
}

double combine(ReduceOp op, double left, double right) {
  switch (op) {
    case ReduceOp::kMin:
      return std::min(left, right);
    case ReduceOp::kMax:
      return std::max(left, right);
    case ReduceOp::kProduct:
      return left * right;
    default:
      return left + right;
  }
}

}  // namespace

Pattern::Pattern(const PatternKey& key)
    : element_bytes_(size_of(key.dtype)),
      period_(std::clamp<std::size_t>(key.count, 1, kPeriod)),
      bytes_(period_ * element_bytes_) {}

Pattern Pattern::input(const PatternKey& key, int rank) {
  Pattern pattern(key);
  for (std::size_t i = 0; i < pattern.period_; ++i) {
    store_element(key.dtype, pattern.bytes_.data(), i, input_value(key, rank, i));
  }
  return pattern;
}

Pattern Pattern::reduced(const PatternKey& key) {
  Pattern pattern(key);
  for (std::size_t i = 0; i < pattern.period_; ++i) {
    double value = input_value(key, 0, i);
    for (int rank = 1; rank < key.ranks; ++rank) {
      value = combine(key.op, value, input_value(key, rank, i));
    }
    if (key.op == ReduceOp::kAverage) value /= key.ranks;
    store_element(key.dtype, pattern.bytes_.data(), i, value);
  }
  return pattern;
}

void Pattern::fill(std::span<std::byte> data) const {
  for (std::size_t at = 0; at < data.size(); at += bytes_.size()) {
    std::memcpy(&data[at], bytes_.data(), std::min(bytes_.size(), data.size() - at));
  }
}

std::size_t Pattern::count_wrong(std::span<const std::byte> data, std::size_t first) const {
  std::size_t wrong = 0;
  for (auto expected = std::span(bytes_).subspan(first % period_ * element_bytes_); !data.empty();
       expected = bytes_) {
    const std::size_t length = std::min(expected.size(), data.size());
    if (std::memcmp(data.data(), expected.data(), length) != 0) {
      for (std::size_t at = 0; at < length; at += element_bytes_) {
        if (std::memcmp(&data[at], &expected[at], element_bytes_) != 0) ++wrong;
      }
    }
    data = data.subspan(length);
  }
  return wrong;
}

}  // namespace gradwire::bench

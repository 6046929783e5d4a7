#include "collectives/reduce/squares.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <vector>

#include "collectives/reduce/reduce.hpp"
#include "compression/format/sketch.hpp"

namespace gradwire {
namespace {

using Widened = std::array<float, kSketchSize>;

/// Calls visit(floats, count) on successive runs of at most kSketchSize elements.
template <class Visit>
void for_each_row(const std::byte* values, DType dtype, std::size_t count, Visit visit) {
  Widened widened;  // NOLINT(cppcoreguidelines-pro-type-member-init): written before it is read
  auto* const room = reinterpret_cast<std::byte*>(widened.data());
  for (std::size_t first = 0; first < count; first += kSketchSize) {
    const std::byte* const row = values + first * size_of(dtype);
    const std::size_t length = std::min(kSketchSize, count - first);
    if (is_half(dtype)) reduce({.input_type = dtype}, {&row, 1}, length, room);
    visit(is_half(dtype) ? room : row, length);
  }
}

template <class T>
T load(const std::byte* values, std::size_t index) {
  T value;
  std::memcpy(&value, values + index * sizeof value, sizeof value);
  return value;
}

// Separate sums let the compiler use vectors of any width with no change of order.
template <class T>
double add_squares(const std::byte* values, std::size_t count) {
  constexpr std::size_t kSums = 16;
  std::array<double, kSums> sums{};
  const auto add = [&](std::size_t first, std::size_t length) {
    for (std::size_t i = 0; i < length; ++i) {
      const double value = load<T>(values, first + i);
      sums[i] += value * value;
    }
  };
  const std::size_t whole = count / kSums * kSums;
  for (std::size_t first = 0; first < whole; first += kSums) add(first, kSums);
  add(whole, count - whole);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

const std::vector<float>& sketch_signs() {
  static const std::vector<float> kSigns = [] {
    std::vector<float> signs(2 * kSketchSize);
    for (std::uint32_t i = 0; i < signs.size(); ++i) signs[i] = sketch_sign(i);
    return signs;
  }();
  return kSigns;
}

}  // namespace

double sum_of_squares(const std::byte* values, DType dtype, std::size_t count) {
  if (dtype == DType::kFloat64) return add_squares<double>(values, count);
  double sum = 0;
  for_each_row(values, dtype, count, [&](const std::byte* floats, std::size_t length) {
    sum += add_squares<float>(floats, length);
  });
  return sum;
}

void add_to_sketch(float* sketch, const std::byte* values, DType dtype, std::size_t count,
                   std::uint64_t seed) {
  std::uint64_t rows = 0;
  for_each_row(values, dtype, count, [&](const std::byte* floats, std::size_t length) {
    const SketchRow row(seed, rows++);
    const float* const signs = &sketch_signs()[row.first_sign];
    const auto add = [&](std::size_t first_bucket, std::size_t first, std::size_t end) {
      for (std::size_t i = first, bucket = first_bucket; i < end; ++i, ++bucket) {
        sketch[bucket] += row.sign * signs[bucket] * load<float>(floats, i);
      }
    };
    const std::size_t before_wrap = std::min(length, kSketchSize - row.first_bucket);
    add(row.first_bucket, 0, before_wrap);
    add(0, before_wrap, length);
  });
}

}  // namespace gradwire

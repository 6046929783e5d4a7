// Seeded data for kernel tests, in buffers at odd addresses.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <random>
#include <span>
#include <vector>

#include "common/half.hpp"
#include "common/memory.hpp"

namespace gradwire {

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t bits() { return engine_(); }
  std::size_t below(std::size_t limit) { return engine_() % limit; }
  float normal() { return normal_(engine_); }

  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  /// A value at one of the edges of float32 or of a half type.
  float extreme() {
    using Limits = std::numeric_limits<float>;
    const float magnitude =
        among({0.0F, Limits::denorm_min(), Limits::min(), 0x1p-25F, 0x1.8p-24F, 0.5F, 65504.0F,
               65520.0F, Limits::max(), Limits::infinity(), std::bit_cast<float>(0x7f812345U)});
    return below(2) == 0 ? magnitude : -magnitude;
  }

 private:
  std::mt19937_64 engine_;
  std::normal_distribution<float> normal_;
};

/// Bytes whose alignment varies with `shift`, and which end where their allocation does, so that
/// AddressSanitizer sees any access beyond them.
class ShiftedBytes {
 public:
  ShiftedBytes(std::size_t size, std::size_t shift)
      : storage_(shift + 1 + size, std::byte{0xa5}), shift_(shift + 1) {}
  ShiftedBytes(ConstBytes bytes, std::size_t shift) : ShiftedBytes(bytes.size(), shift) {
    std::ranges::copy(bytes, data());
  }

  std::byte* data() { return storage_.data() + shift_; }
  Bytes bytes() { return Bytes(storage_).subspan(shift_); }

 private:
  std::vector<std::byte> storage_;
  std::size_t shift_;
};

inline std::vector<std::byte> to_bytes(std::span<const float> values, DType dtype) {
  std::vector<std::byte> bytes(values.size() * size_of(dtype));
  for (std::size_t i = 0; i < values.size(); ++i) store_float(values[i], dtype, bytes.data(), i);
  return bytes;
}

inline testing::AssertionResult same_bits(ConstBytes actual, ConstBytes expected, DType dtype) {
  if (std::ranges::equal(actual, expected)) return testing::AssertionSuccess();
  const auto same = std::ranges::mismatch(actual, expected).in1 - actual.begin();
  return testing::AssertionFailure() << "element " << same / size_of(dtype) << " of "
                                     << expected.size() / size_of(dtype) << " differs";
}

}  // namespace gradwire

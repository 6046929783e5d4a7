#include "bench/workload/elements.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>

namespace gradwire::bench {
namespace {

constexpr unsigned kHalfSign = 0x8000;

/// The layout of a 16-bit floating-point type.
struct HalfFormat {
  int fraction_bits;
  int min_exponent;

  [[nodiscard]] unsigned infinity() const {
    return (kHalfSign - 1) >> fraction_bits << fraction_bits;
  }
};

HalfFormat format_of(DType dtype) {
  return dtype == DType::kFloat16 ? HalfFormat{10, -14} : HalfFormat{7, -126};
}

double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52);
}

std::uint16_t encode_half(HalfFormat format, float value) {
  const unsigned sign = std::signbit(value) ? kHalfSign : 0;
  if (std::isnan(value)) return kHalfSign - 1;
  if (std::isinf(value)) return sign | format.infinity();
  const int exponent = std::max(std::ilogb(value), format.min_exponent);
  const double units = std::rint(std::abs(value) * power_of_two(format.fraction_bits - exponent));
  // The leading one of a normal number, and any carry, spill into the exponent's field.
  const unsigned bits =
      ((exponent - format.min_exponent) << format.fraction_bits) + static_cast<unsigned>(units);
  return sign | std::min(bits, format.infinity());
}

double decode_half(HalfFormat format, std::uint16_t bits) {
  const unsigned magnitude = bits & ~kHalfSign;
  const int steps = std::max(static_cast<int>(magnitude >> format.fraction_bits) - 1, 0);
  double value = (magnitude - (steps << format.fraction_bits)) *
                 power_of_two(format.min_exponent + steps - format.fraction_bits);
  if (magnitude >= format.infinity()) value = magnitude == format.infinity() ? INFINITY : NAN;
  return (bits & kHalfSign) != 0 ? -value : value;
}

template <class T>
T read(const void* data, std::size_t index) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(data) + index * sizeof(T), sizeof(T));
  return value;
}

template <class T, class From>
void write(void* data, std::size_t index, From from) {
  const auto value = static_cast<T>(from);
  std::memcpy(static_cast<std::byte*>(data) + index * sizeof(T), &value, sizeof(T));
}

}  // namespace

double load_element(DType dtype, const void* data, std::size_t index) {
  switch (dtype) {
    case DType::kFloat16:
    case DType::kBFloat16:
      return decode_half(format_of(dtype), read<std::uint16_t>(data, index));
    case DType::kFloat32:
      return read<float>(data, index);
    case DType::kFloat64:
      return read<double>(data, index);
    case DType::kInt8:
      return read<std::int8_t>(data, index);
    case DType::kInt16:
      return read<std::int16_t>(data, index);
    case DType::kInt32:
      return read<std::int32_t>(data, index);
    case DType::kInt64:
      return static_cast<double>(read<std::int64_t>(data, index));
    default:
      return read<std::uint8_t>(data, index);
  }
}

void store_element(DType dtype, void* data, std::size_t index, double value) {
  if (dtype == DType::kFloat32) return write<float>(data, index, value);
  if (dtype == DType::kFloat64) return write<double>(data, index, value);
  if (dtype == DType::kBool) return write<bool>(data, index, value != 0);
  if (is_half(dtype)) {
    return write<std::uint16_t>(data, index,
                                encode_half(format_of(dtype), static_cast<float>(value)));
  }
  const auto whole = static_cast<std::int64_t>(std::floor(value));
  switch (size_of(dtype)) {
    case 1:
      return write<std::uint8_t>(data, index, whole);
    case 2:
      return write<std::uint16_t>(data, index, whole);
    case 4:
      return write<std::uint32_t>(data, index, whole);
    default:
      return write<std::int64_t>(data, index, whole);
  }
}

double round_to(DType dtype, double value) {
  std::uint64_t element = 0;
  store_element(dtype, &element, 0, value);
  return load_element(dtype, &element, 0);
}

void fill_normal(const TensorView& tensor, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal;
  for (std::size_t i = 0, count = tensor.count(); i < count; ++i) {
    store_element(tensor.dtype, tensor.data, i, normal(random));
  }
}

}  // namespace gradwire::bench

#include "bench/workload/elements.hpp"

#include <cmath>
#include <cstring>
#include <random>

#include "common/half.hpp"

namespace gradwire::bench {
namespace {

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
    case DType::kFloat32:
      return load_float(dtype, static_cast<const std::byte*>(data), index);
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
  if (dtype == DType::kFloat64) return write<double>(data, index, value);
  if (dtype == DType::kBool) return write<bool>(data, index, value != 0);
  if (is_floating(dtype)) {
    return store_float(static_cast<float>(value), dtype, static_cast<std::byte*>(data), index);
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

#include "gradwire/tensor.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>
#include <utility>

#include "common/memory.hpp"
#include "gradwire/error.hpp"
#include "gradwire/limits.hpp"

namespace gradwire {
namespace {

constexpr std::int64_t kMaxElements = std::int64_t{1} << 56;

void validate_shape(const Shape& shape) {
  if (shape.size() > kMaxDimensions) {
    throw InvalidArgument(fmt::format("a tensor may have at most {} dimensions, not {}",
                                      kMaxDimensions, shape.size()));
  }
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0 || (extent > 0 && count > kMaxElements / extent)) {
      throw InvalidArgument(fmt::format("the shape {} is negative or too large", to_string(shape)));
    }
    if (extent > 0) count *= extent;
  }
}

std::vector<std::int64_t> strides_in_bytes(const TensorView& tensor) {
  const auto element_bytes = static_cast<std::int64_t>(size_of(tensor.dtype));
  std::vector<std::int64_t> strides(tensor.shape.size());
  std::int64_t dense = 1;
  for (std::size_t i = strides.size(); i-- > 0;) {
    strides[i] = element_bytes * (tensor.strides.empty() ? dense : tensor.strides[i]);
    dense *= tensor.shape[i];
  }
  return strides;
}

template <std::size_t kElementBytes>
void copy_strided(const std::byte* from, const std::int64_t* from_strides, std::byte* to,
                  const std::int64_t* to_strides, std::span<const std::int64_t> shape) {
  constexpr auto kDense = static_cast<std::int64_t>(kElementBytes);
  const std::int64_t from_step = *from_strides;
  const std::int64_t to_step = *to_strides;
  const std::int64_t extent = shape[0];
  if (shape.size() > 1) {
    for (std::int64_t i = 0; i < extent; ++i) {
      copy_strided<kElementBytes>(from + i * from_step, from_strides + 1, to + i * to_step,
                                  to_strides + 1, shape.subspan(1));
    }
  } else if (from_step == kDense && to_step == kDense) {
    std::memcpy(to, from, static_cast<std::size_t>(extent) * kElementBytes);
  } else {
    for (std::int64_t i = 0; i < extent; ++i) {
      std::memcpy(to + i * to_step, from + i * from_step, kElementBytes);
    }
  }
}

}  // namespace

std::size_t element_count(std::span<const std::int64_t> shape) {
  std::size_t count = 1;
  for (const std::int64_t extent : shape) count *= static_cast<std::size_t>(extent);
  return count;
}

std::string to_string(std::span<const std::int64_t> shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

std::size_t TensorView::count() const { return element_count(shape); }

bool TensorView::is_contiguous() const {
  if (strides.empty() || count() == 0) return true;
  std::int64_t dense = 1;
  for (std::size_t i = shape.size(); i-- > 0;) {
    if (shape[i] != 1 && strides[i] != dense) return false;
    dense *= shape[i];
  }
  return true;
}

void TensorView::require_dense(DType expected) const {
  if (dtype != expected) {
    throw InvalidArgument(
        fmt::format("the tensor holds {}, not {}", to_string(dtype), to_string(expected)));
  }
  if (!is_contiguous() || device.kind != DeviceKind::kHost) {
    throw InvalidArgument("only a contiguous host tensor can be read as a span");
  }
}

void validate(const TensorView& tensor) {
  validate_shape(tensor.shape);
  if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()) {
    throw InvalidArgument(fmt::format("the strides {} do not fit the shape {}",
                                      to_string(tensor.strides), to_string(tensor.shape)));
  }
  if (tensor.count() == 0) return;
  if (tensor.data == nullptr) throw InvalidArgument("the tensor has elements but no data");
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype) != 0) {
    throw InvalidArgument(
        fmt::format("the tensor's data is not aligned for {}", to_string(tensor.dtype)));
  }
}

TensorView reshape(TensorView tensor, Shape shape) {
  validate_shape(shape);
  if (!tensor.is_contiguous() || element_count(shape) != tensor.count()) {
    throw InvalidArgument(fmt::format("cannot view a {}tensor of shape {} as {}",
                                      tensor.is_contiguous() ? "" : "strided ",
                                      to_string(tensor.shape), to_string(shape)));
  }
  tensor.shape = std::move(shape);
  tensor.strides.clear();
  return tensor;
}

TensorView allocate(DType dtype, Shape shape) {
  validate_shape(shape);
  std::shared_ptr<void> memory = allocate_bytes(element_count(shape) * size_of(dtype));
  void* data = memory.get();
  return {.data = data, .dtype = dtype, .shape = std::move(shape), .owner = std::move(memory)};
}

void copy(const TensorView& from, const TensorView& to) {
  if (from.dtype != to.dtype || from.shape != to.shape) {
    throw InvalidArgument(fmt::format("cannot copy {} {} into {} {}", to_string(from.dtype),
                                      to_string(from.shape), to_string(to.dtype),
                                      to_string(to.shape)));
  }
  if (from.count() == 0) return;
  if (from.is_contiguous() && to.is_contiguous()) {
    std::memmove(to.data, from.data, from.bytes());
    return;
  }
  const std::size_t element_bytes = size_of(from.dtype);
  const auto kernel = element_bytes == 1   ? copy_strided<1>
                      : element_bytes == 2 ? copy_strided<2>
                      : element_bytes == 4 ? copy_strided<4>
                                           : copy_strided<8>;
  kernel(static_cast<const std::byte*>(from.data), strides_in_bytes(from).data(),
         static_cast<std::byte*>(to.data), strides_in_bytes(to).data(), from.shape);
}

}  // namespace gradwire

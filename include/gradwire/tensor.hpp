// A view of a tensor's memory: what every operation takes and returns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "gradwire/dtype.hpp"

namespace gradwire {

using Shape = std::vector<std::int64_t>;

enum class DeviceKind : std::uint8_t { kHost, kCuda };

struct Device {
  DeviceKind kind = DeviceKind::kHost;
  int index = 0;
  bool operator==(const Device&) const = default;
};

struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Shape shape{};
  /// In elements, one for each dimension. Empty means row-major and dense.
  std::vector<std::int64_t> strides{};
  Device device{};
  bool read_only = false;
  /// Keeps `data` alive, and decides who may touch it after a fatal error.
  ///
  /// With an owner the network reads and writes `data` directly. MPI cannot cancel a transfer, so
  /// a fatal error in mid-transfer makes the runtime hold the owner until the process ends.
  ///
  /// Without one the bytes pass through the runtime's own buffers. The caller keeps `data` valid
  /// until the operation ends, well or badly; nothing touches it after that.
  ///
  /// Any thread may drop the last reference, so a deleter must not block or call gradwire.
  std::shared_ptr<void> owner{};
  /// On a GPU: the cudaStream_t that computes or uses the tensor; null is the default stream. An
  /// operation waits for what that stream has got by the time of the call. A result that gradwire
  /// allocates belongs to its input's stream, which must outlive it.
  void* stream = nullptr;
  /// A recorded cudaEvent_t to wait for instead. Keep it, as it is, until the operation ends.
  void* event = nullptr;

  [[nodiscard]] std::size_t count() const;
  [[nodiscard]] std::size_t bytes() const { return count() * size_of(dtype); }
  [[nodiscard]] bool is_contiguous() const;

  /// The elements of a contiguous host tensor. Throws InvalidArgument if they are not `T`.
  template <class T>
  [[nodiscard]] std::span<T> values() const {
    require_dense(dtype_of<std::remove_const_t<T>>());
    return {static_cast<T*>(data), count()};
  }

 private:
  void require_dense(DType expected) const;
};

/// A one-dimensional view, with no owner, of a vector, array or span.
template <class Range>
TensorView view(Range& range) {
  using T = std::remove_pointer_t<decltype(std::data(range))>;
  return {.data = const_cast<std::remove_const_t<T>*>(std::data(range)),
          .dtype = dtype_of<std::remove_const_t<T>>(),
          .shape = {static_cast<std::int64_t>(std::size(range))},
          .read_only = std::is_const_v<T>};
}

/// Gives a contiguous tensor another shape with as many elements.
TensorView reshape(TensorView tensor, Shape shape);

/// A new, uninitialised host tensor that owns its memory.
TensorView allocate(DType dtype, Shape shape);

/// Copies between two host tensors of one type and shape, whatever their strides.
void copy(const TensorView& from, const TensorView& to);

/// Throws InvalidArgument for a negative or overflowing shape, too many dimensions, strides that
/// do not fit the shape, or data that is null or misaligned.
void validate(const TensorView& tensor);

/// The number of elements in a shape.
std::size_t element_count(std::span<const std::int64_t> shape);

/// "[2, 3]".
std::string to_string(std::span<const std::int64_t> shape);

}  // namespace gradwire

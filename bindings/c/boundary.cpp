#include "bindings/c/boundary.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <string>

#include "gradwire/error.hpp"
#include "gradwire/limits.hpp"
#include "gradwire/store.hpp"

namespace gradwire::c_abi {
namespace {

// The C constants are fixed for good; these fail if the C++ ones move.
static_assert(GW_FLOAT16 == int{static_cast<std::uint8_t>(DType::kFloat16)});
static_assert(GW_FLOAT32 == int{static_cast<std::uint8_t>(DType::kFloat32)});
static_assert(GW_BOOL == int{static_cast<std::uint8_t>(DType::kBool)});
static_assert(GW_CUDA == int{static_cast<std::uint8_t>(DeviceKind::kCuda)});

// No real struct comes near this; a larger size means that the field was never set.
constexpr std::size_t kMaxStructBytes = 4096;

thread_local std::string last_error;

std::size_t struct_size_of(const void* given) {
  std::size_t bytes = 0;
  std::memcpy(&bytes, given, sizeof bytes);
  return bytes;
}

}  // namespace

Failure classify(const std::exception_ptr& error) noexcept {
  if (!error) return {GW_OK, ""};
  try {
    std::rethrow_exception(error);
  } catch (const InvalidArgument& thrown) {
    return {GW_INVALID_ARGUMENT, thrown.what()};
  } catch (const StateError& thrown) {
    return {GW_STATE_ERROR, thrown.what()};
  } catch (const MismatchError& thrown) {
    return {GW_MISMATCH_ERROR, thrown.what()};
  } catch (const PeerError& thrown) {
    return {GW_PEER_ERROR, thrown.what()};
  } catch (const TimeoutError& thrown) {
    return {GW_TIMEOUT_ERROR, thrown.what()};
  } catch (const TransportError& thrown) {
    return {GW_TRANSPORT_ERROR, thrown.what()};
  } catch (const CheckpointError& thrown) {
    return {GW_CHECKPOINT_ERROR, thrown.what()};
  } catch (const OutOfMemory& thrown) {
    return {GW_OUT_OF_MEMORY, thrown.what()};
  } catch (const std::bad_alloc&) {
    return {GW_OUT_OF_MEMORY, "out of memory"};
  } catch (const std::exception& thrown) {
    return {GW_OTHER_ERROR, thrown.what()};
  } catch (...) {
    return {GW_OTHER_ERROR, "an unknown exception"};
  }
}

gw_status report(const std::exception_ptr& error) noexcept {
  const Failure failure = classify(error);
  try {
    last_error = failure.message;
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";  // fits in the string itself
  }
  return failure.status;
}

void refuse_null(std::string_view what) {
  throw InvalidArgument(fmt::format("{} must not be null", what));
}

void check_struct_size(const void* given, std::size_t known_bytes, std::string_view what) {
  const std::size_t bytes = struct_size_of(not_null(given, what));
  if (bytes < known_bytes || bytes > kMaxStructBytes) {
    throw InvalidArgument(fmt::format(
        "the struct_size of {} is {}, not {}: initialise the struct with its GW_*_INIT macro", what,
        bytes, known_bytes));
  }
}

void check_input_struct(const void* given, std::size_t known_bytes, std::string_view what) {
  check_struct_size(given, known_bytes, what);
  const auto* bytes = static_cast<const unsigned char*>(given);
  if (std::any_of(bytes + known_bytes, bytes + struct_size_of(given),
                  [](unsigned char byte) { return byte != 0; })) {
    throw InvalidArgument(
        fmt::format("{} sets a field that gradwire {} does not have", what, gw_version()));
  }
}

DType dtype_from(std::int32_t dtype) {
  if (dtype < GW_FLOAT16 || dtype > GW_BOOL) {
    throw InvalidArgument(fmt::format("{} is not a dtype, such as GW_FLOAT32", dtype));
  }
  return static_cast<DType>(dtype);
}

TensorView view_from(const gw_tensor* tensor, std::string_view what) {
  const gw_tensor& given = read(tensor, what);
  if (given.ndim < 0 || std::cmp_greater(given.ndim, kMaxDimensions)) {
    throw InvalidArgument(fmt::format("{} has {} dimensions, and may have 0 to {}", what,
                                      given.ndim, kMaxDimensions));
  }
  if (given.ndim > 0 && given.shape == nullptr) refuse_null(fmt::format("the shape of {}", what));
  if (given.device_kind != GW_HOST && given.device_kind != GW_CUDA) {
    throw InvalidArgument(fmt::format("the device_kind of {} must be GW_HOST or GW_CUDA", what));
  }
  if ((given.retain == nullptr) != (given.release == nullptr)) {
    throw InvalidArgument(fmt::format("{} must have both retain and release, or neither", what));
  }

  TensorView view{.data = given.data,
                  .dtype = dtype_from(given.dtype),
                  .shape = Shape(given.shape, given.shape + given.ndim),
                  .device = {static_cast<DeviceKind>(given.device_kind), given.device_index},
                  .stream = given.stream,
                  .event = given.event};
  if (given.strides != nullptr) view.strides.assign(given.strides, given.strides + given.ndim);
  if (given.retain != nullptr) {
    given.retain(given.owner);
    view.owner = std::shared_ptr<void>(
        given.data, [release = given.release, owner = given.owner](void*) { release(owner); });
  }
  return view;
}

std::optional<TensorView> out_from(const gw_tensor* out, bool blocking) {
  if (out != nullptr) return view_from(out, "out");
  if (blocking) throw InvalidArgument("the result needs a place: pass out, or ask for a handle");
  return std::nullopt;
}

gw_tensor describe(const TensorView& view) {
  gw_tensor tensor =
      GW_TENSOR_INIT(view.data, static_cast<std::int32_t>(view.dtype),
                     static_cast<std::int32_t>(view.shape.size()), view.shape.data());
  if (!view.strides.empty()) tensor.strides = view.strides.data();
  tensor.device_kind = static_cast<std::int32_t>(view.device.kind);
  tensor.device_index = view.device.index;
  tensor.stream = view.stream;
  return tensor;
}

void deliver(Handle operation, gw_handle** handle) {
  if (handle == nullptr) {
    operation.wait();
  } else {
    *handle = new gw_handle(std::move(operation));
  }
}

}  // namespace gradwire::c_abi

const char* gw_last_error(void) { return gradwire::c_abi::last_error.c_str(); }

const char* gw_version(void) { return GRADWIRE_VERSION; }

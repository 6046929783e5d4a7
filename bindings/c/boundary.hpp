// What every function of the C ABI does at the boundary: it checks pointers, reads structs of any
// version, and turns exceptions into status codes.
#pragma once

#include <cstddef>
#include <exception>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>

#include "gradwire/gradwire.h"
#include "gradwire/runtime.hpp"

struct gw_group {
  gradwire::Group group;
  bool is_world = false;
};

struct gw_runtime {
  explicit gw_runtime(const gradwire::Options& options) : runtime(options), world{runtime, true} {}

  gradwire::Runtime runtime;
  gw_group world;
};

struct gw_handle {
  explicit gw_handle(gradwire::Handle operation) : handle(std::move(operation)) {}

  gradwire::Handle handle;
  /// The pointers that C is given lead into these.
  std::optional<gradwire::TensorView> output;
  std::optional<gradwire::TensorView> row_ids;
  std::mutex output_mutex;
};

namespace gradwire::c_abi {

struct Failure {
  gw_status status;
  /// Lives as long as the exception.
  const char* message;
};

Failure classify(const std::exception_ptr& error) noexcept;

/// Keeps the message for gw_last_error, and returns the status.
gw_status report(const std::exception_ptr& error) noexcept;

template <class Body>
gw_status guarded(Body body) noexcept {
  try {
    body();
    return GW_OK;
  } catch (...) {
    return report(std::current_exception());
  }
}

[[noreturn]] void refuse_null(std::string_view what);

template <class T>
T* not_null(T* pointer, std::string_view what) {
  if (pointer == nullptr) refuse_null(what);
  return pointer;
}

/// Throws unless the caller's struct is at least `known_bytes` long. When a struct grows, its
/// first size must stay acceptable here, and the new fields take their defaults.
void check_struct_size(const void* given, std::size_t known_bytes, std::string_view what);

/// The same, and throws if a newer header's fields, which this library would ignore, are in use.
void check_input_struct(const void* given, std::size_t known_bytes, std::string_view what);

template <class Struct>
const Struct& read(const Struct* given, std::string_view what) {
  check_input_struct(given, sizeof(Struct), what);
  return *given;
}

/// Replaces the fields that this library knows, and leaves the caller's struct_size.
template <class Struct>
void write(Struct* given, Struct value, std::string_view what) {
  check_struct_size(given, sizeof(Struct), what);
  value.struct_size = given->struct_size;
  *given = value;
}

DType dtype_from(std::int32_t dtype);
TensorView view_from(const gw_tensor* tensor, std::string_view what);
/// `blocking` calls have no handle that could hold an allocated result.
std::optional<TensorView> out_from(const gw_tensor* out, bool blocking);
/// Points into `view`.
gw_tensor describe(const TensorView& view);

/// Hands the operation to the caller, or with a null `handle` waits for it.
void deliver(Handle operation, gw_handle** handle);

}  // namespace gradwire::c_abi

// Python's arrays as TensorViews and back, without copying. All of it needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <bit>
#include <cstdint>
#include <optional>

#include "gradwire/tensor.hpp"

namespace gradwire::python {

namespace nb = nanobind;

/// Views a torch.Tensor, or any object with DLPack or the buffer protocol. The view's owner keeps
/// the memory alive. Throws InvalidArgument with what is accepted.
TensorView import_tensor(nb::handle object);

/// The same for an operation's `out`, which is often None, or the object behind `input`.
std::optional<TensorView> import_out(nb::handle out, nb::handle tensor, const TensorView& input);

/// An object with DLPack and the buffer protocol that shares the ownership of `tensor`.
nb::object export_tensor(const TensorView& tensor);

/// Python holds a cudaStream_t as an integer.
inline void* stream_at(std::uintptr_t address) { return std::bit_cast<void*>(address); }

}  // namespace gradwire::python

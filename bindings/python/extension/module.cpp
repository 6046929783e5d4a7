// The entry point of gradwire._core: exceptions, handles and the callback thread's loop.
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "bindings/python/extension/bindings.hpp"
#include "bindings/python/extension/tensors.hpp"
#include "collectives/device/cuda.hpp"
#include "collectives/reduce/squares.hpp"
#include "gradwire/error.hpp"
#include "gradwire/store.hpp"

namespace gradwire::python {
namespace {

// Raises the class of the same name from gradwire.errors. The latest registration is tried first.
template <class Exception>
void translate(const char* name) {
  nb::object type = nb::module_::import_("gradwire.errors").attr(name);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* python_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Exception& error) {
          // A message may quote a path or a peer's text, which need not be UTF-8.
          const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
              error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "replace"));
          if (message) PyErr_SetObject(static_cast<PyObject*>(python_type), message.ptr());
        }
      },
      type.release().ptr());
}

TensorView wait(const PyHandle& self) {
  const Handle& handle = self.get();
  if (handle.done()) return handle.wait();
  const nb::gil_scoped_release unlocked;
  return handle.wait();
}

bool wait_for(const PyHandle& self, double seconds) {
  if (!(seconds >= 0)) throw InvalidArgument("the time to wait must be zero or more seconds");
  constexpr double kForever = 1e9;  // beyond this, a deadline in nanoseconds could overflow
  const std::chrono::duration<double> limit(std::min(seconds, kForever));
  return self.get().wait_for(std::chrono::duration_cast<std::chrono::nanoseconds>(limit));
}

nb::object bfloat16_bits(nb::handle object) {
  TensorView tensor = import_tensor(object);
  if (tensor.dtype != DType::kBFloat16) throw InvalidArgument("the tensor is not bfloat16");
  tensor.dtype = DType::kInt16;
  return export_tensor(tensor);
}

double squares_on_host(nb::handle object) {
  const TensorView tensor = import_tensor(object);
  if (tensor.device.kind != DeviceKind::kHost || !is_floating(tensor.dtype) ||
      !tensor.is_contiguous()) {
    throw InvalidArgument("the tensor is not contiguous floating-point memory on the host");
  }
  const nb::gil_scoped_release unlocked;
  return sum_of_squares(static_cast<const std::byte*>(tensor.data), tensor.dtype, tensor.count());
}

}  // namespace

int to_int(nb::handle number, const char* what) {
  if (int value = 0; nb::try_cast(number, value)) return value;
  throw InvalidArgument(std::string(what) + " must be an integer of 32 bits, not " +
                        nb::repr(number).c_str());
}

void bind_handle(nb::module_& module) {
  nb::class_<PyHandle>(module, "Handle", nb::is_final())
      .def("done", [](const PyHandle& self) { return self.get().done(); })
      .def("wait",
           [](const PyHandle& self) {
             const ReleaseAtEnd release;
             wait(self);
           })
      .def("wait_on",
           [](PyHandle& self, std::uintptr_t stream) {
             self.set_queued(without_gil([&] { return self.get().wait_on(stream_at(stream)); }));
           })
      .def("wait_for", &wait_for, WithoutGil())
      .def("output",
           [](const PyHandle& self) {
             return export_tensor(self.queued() ? *self.queued() : wait(self));
           })
      .def(
          "received_splits", [](const PyHandle& self) { return self.get().received_splits(); },
          WithoutGil())
      .def(
          "sender", [](const PyHandle& self) { return self.get().sender(); }, WithoutGil())
      .def("on_done", [](const PyHandle& self, nb::callable callback) {
        call_when_done(self.get(), std::move(callback));
      });
}

}  // namespace gradwire::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace gradwire;
  using namespace gradwire::python;

  // A forked child and a failed job leave objects alive on purpose.
  nb::set_leak_warnings(false);
  module.attr("__version__") = GRADWIRE_VERSION;

  translate<Error>("Error");
  translate<InvalidArgument>("InvalidArgument");
  translate<StateError>("StateError");
  translate<MismatchError>("MismatchError");
  translate<PeerError>("PeerError");
  translate<TimeoutError>("TimeoutError");
  translate<TransportError>("TransportError");
  translate<OutOfMemory>("OutOfMemory");
  translate<CheckpointError>("CheckpointError");

  bind_handle(module);
  bind_group(module);
  bind_runtime(module);
  bind_store(module);

  module.def("cuda_built", &gpu::cuda_built);
  module.def("nccl_built", &gpu::nccl_built);
  module.def("bfloat16_bits", &bfloat16_bits);
  module.def("sum_of_squares", &squares_on_host);
  module.def("leak", [](nb::handle thing) { thing.inc_ref(); });
  module.def("serve_callbacks", &serve_callbacks);
  module.def("stop_callbacks", &stop_callbacks);
}

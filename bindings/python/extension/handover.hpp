// How the runtime's threads hand work to Python. They never take the GIL, because one busy Python
// thread would then stall the communication of every rank.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>

#include "gradwire/handle.hpp"

namespace gradwire::python {

namespace nb = nanobind;

/// A TensorView::owner for Python's memory. Any thread may drop it, which queues `array` and
/// `storage` for release_returned().
std::shared_ptr<void> lend(nb::ndarray<nb::ro> array, nb::object storage);

/// Lets go of the memory that the runtime has finished with. Needs the GIL, and may run any
/// Python code, so no lock may be held.
void release_returned();

/// Calls release_returned() as it ends, so what this thread drops meanwhile need wake no other.
class ReleaseAtEnd {
 public:
  ReleaseAtEnd();
  ~ReleaseAtEnd();
  ReleaseAtEnd(const ReleaseAtEnd&) = delete;
  ReleaseAtEnd& operator=(const ReleaseAtEnd&) = delete;
};

/// Has serve_callbacks() call `callback` when the operation ends; calls it at once if it has.
void call_when_done(const Handle& handle, nb::callable callback);

/// Runs callbacks as they fall due, and sleeps without the GIL, until stop_callbacks().
void serve_callbacks();
void stop_callbacks();

}  // namespace gradwire::python

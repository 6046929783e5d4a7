// The parts of the gradwire._core module, and what they share. _core.pyi describes the module.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <utility>

#include "bindings/python/extension/handover.hpp"
#include "gradwire/group.hpp"
#include "gradwire/handle.hpp"

namespace gradwire::python {

/// For every call that may block: other Python threads run meanwhile.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class Function>
auto without_gil(Function function) {
  const nb::gil_scoped_release unlocked;
  return function();
}

/// Reads a priority, a rank or a tag. Throws InvalidArgument for what is no integer, or too large.
int to_int(nb::handle number, const char* what);

/// _core.Handle. A handle keeps its output alive, so dropping one may return a loan.
class PyHandle {
 public:
  explicit PyHandle(Handle handle) : handle_(std::move(handle)) {}
  PyHandle(PyHandle&&) = default;
  ~PyHandle() {
    const ReleaseAtEnd release;
    handle_.reset();
    queued_.reset();
  }

  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): empty only in the destructor
  [[nodiscard]] const Handle& get() const { return *handle_; }

  /// The output that wait_on has given, which may not be complete yet.
  [[nodiscard]] const std::optional<TensorView>& queued() const { return queued_; }
  void set_queued(TensorView output) { queued_ = std::move(output); }

 private:
  std::optional<Handle> handle_;
  std::optional<TensorView> queued_;
};

void bind_handle(nb::module_& module);
void bind_group(nb::module_& module);
void bind_residuals(nb::module_& module, nb::class_<Group>& group);
void bind_runtime(nb::module_& module);
void bind_store(nb::module_& module);

}  // namespace gradwire::python

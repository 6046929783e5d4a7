// _core.Runtime: start-up, the job's shape, counters, and the delivery of Ctrl-C.
#include "gradwire/runtime.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/extension/bindings.hpp"

namespace gradwire::python {
namespace {

// Python runs signal handlers on its main thread alone, so the others need not take the GIL.
std::function<void()> signal_check() {
  const auto main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  return [main_thread] {
    if (PyThread_get_thread_ident() != main_thread) return;
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  };
}

void start(Runtime* self, const std::map<std::string, std::string>& settings,
           std::optional<int> communicator) {
  Options options{.communicator = communicator, .while_blocked = signal_check()};
  for (const auto& [name, value] : settings) options.set(name, value);
  const nb::gil_scoped_release unlocked;
  new (self) Runtime(options);
}

nb::dict stats(const Runtime& runtime) {
  const Stats counters = runtime.stats();
  nb::dict result;
  result["bytes_sent"] = counters.bytes_sent;
  result["bytes_sent_between_hosts"] = counters.bytes_sent_between_hosts;
  result["bytes_before_compression"] = counters.bytes_before_compression;
  result["bytes_after_compression"] = counters.bytes_after_compression;
  result["operations"] = counters.operations;
  result["slices"] = counters.slices;
  result["negotiation_rounds"] = counters.negotiation_rounds;
  result["negotiation_bytes"] = counters.negotiation_bytes;
  result["seconds_blocked"] = counters.seconds_blocked;
  result["seconds_in_transfer"] = counters.seconds_in_transfer;
  result["seconds_in_codecs"] = counters.seconds_in_codecs;
  result["link_bytes_per_second"] = counters.link_bytes_per_second;
  result["round_trip_seconds"] = counters.round_trip_seconds;
  result["times_last"] = counters.times_last;
  const int last = counters.most_often_last();
  result["most_often_last"] = last < 0 ? std::nullopt : std::optional(last);
  return result;
}

nb::dict info(const Runtime& runtime) {
  const Info facts = runtime.info();
  nb::dict backends;
  for (const auto& [name, state] : facts.backends) backends[name.c_str()] = state;
  nb::dict result;
  result["version"] = facts.version;
  result["mpi_library"] = facts.mpi_library;
  result["simd"] = facts.simd;
  result["hosts"] = facts.hosts;
  result["backends"] = backends;
  result["settings"] = facts.settings;
  return result;
}

}  // namespace

void bind_runtime(nb::module_& module) {
  nb::class_<Runtime, Group>(module, "Runtime", nb::is_final())
      .def("__init__", &start, nb::arg("settings"), nb::arg("communicator").none())
      .def("local_rank", &Runtime::local_rank)
      .def("local_size", &Runtime::local_size)
      .def("cross_rank", &Runtime::cross_rank)
      .def("cross_size", &Runtime::cross_size)
      .def("new_group", &Runtime::new_group, WithoutGil())
      .def("remove_group", &Runtime::remove_group, WithoutGil())
      .def("stats", &stats)
      .def("seconds_blocked", &Runtime::seconds_blocked)
      .def("info", &info)
      .def("log", &Runtime::log)
      .def("start_timeline", &Runtime::start_timeline, WithoutGil())
      .def("stop_timeline", &Runtime::stop_timeline, WithoutGil())
      .def("shutdown", &Runtime::shutdown, WithoutGil())
      .def("abort", &Runtime::abort, WithoutGil());
}

}  // namespace gradwire::python

// _core.Group: the collectives, and the codecs that go with them.
#include "gradwire/group.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/extension/bindings.hpp"
#include "bindings/python/extension/tensors.hpp"
#include "gradwire/limits.hpp"

namespace gradwire::python {
namespace {

// The arguments with which every collective starts.
struct Call {
  Call(nb::handle tensor, nb::handle out, std::string name, nb::handle priority)
      : input(import_tensor(tensor)),
        options{std::move(name), to_int(priority, "priority"), import_out(out, tensor, input)} {}

  ReduceOptions reducing(std::string_view op, double prescale, double postscale,
                         const Compression* compression = nullptr) {
    return {.name = std::move(options.name),
            .priority = options.priority,
            .out = std::move(options.out),
            .op = parse_reduce_op(op),
            .prescale = prescale,
            .postscale = postscale,
            .compression = compression == nullptr ? Compression{} : *compression};
  }

  TensorView input;
  OpOptions options;
};

nb::object allreduce(Group& group, nb::handle tensor, nb::handle out, std::string name,
                     nb::handle priority, std::string_view op, double prescale, double postscale,
                     const Compression* compression) {
  const ReleaseAtEnd release;
  Call call(tensor, out, std::move(name), priority);
  TensorView result;
  {
    const nb::gil_scoped_release unlocked;
    result =
        group.allreduce(std::move(call.input), call.reducing(op, prescale, postscale, compression));
  }
  return out.is_none() ? export_tensor(result) : nb::none();
}

PyHandle allreduce_async(Group& group, nb::handle tensor, nb::handle out, std::string name,
                         nb::handle priority, std::string_view op, double prescale,
                         double postscale, const Compression* compression, bool in_norm) {
  Call call(tensor, out, std::move(name), priority);
  ReduceOptions options = call.reducing(op, prescale, postscale, compression);
  options.in_norm = in_norm;
  return PyHandle(group.allreduce_async(std::move(call.input), std::move(options)));
}

PyHandle squared_norm_async(Group& group, std::vector<std::string> members, std::string name,
                            nb::handle out) {
  return PyHandle(
      group.squared_norm_async(std::move(members), std::move(name), import_tensor(out)));
}

void add_to_sketch(const Group& group, nb::handle sketch, nb::handle tensor, std::uint64_t seed) {
  const ReleaseAtEnd release;
  const TensorView into = import_tensor(sketch);
  const TensorView from = import_tensor(tensor);
  without_gil([&] { group.add_to_sketch(into, from, seed); });
}

PyHandle reduce_scatter_async(Group& group, nb::handle tensor, nb::handle out, std::string name,
                              nb::handle priority, std::string_view op, double prescale,
                              double postscale) {
  Call call(tensor, out, std::move(name), priority);
  return PyHandle(
      group.reduce_scatter_async(std::move(call.input), call.reducing(op, prescale, postscale)));
}

PyHandle broadcast_async(Group& group, nb::handle tensor, nb::handle out, std::string name,
                         nb::handle priority, nb::handle root) {
  Call call(tensor, out, std::move(name), priority);
  return PyHandle(
      group.broadcast_async(std::move(call.input), to_int(root, "root"), std::move(call.options)));
}

PyHandle allgather_async(Group& group, nb::handle tensor, nb::handle out, std::string name,
                         nb::handle priority) {
  Call call(tensor, out, std::move(name), priority);
  return PyHandle(group.allgather_async(std::move(call.input), std::move(call.options)));
}

PyHandle alltoall_async(Group& group, nb::handle tensor, nb::handle out, std::string name,
                        nb::handle priority, std::vector<std::int64_t> splits) {
  Call call(tensor, out, std::move(name), priority);
  return PyHandle(
      group.alltoall_async(std::move(call.input), std::move(splits), std::move(call.options)));
}

PyHandle send_async(Group& group, nb::handle tensor, nb::handle to, nb::handle tag,
                    nb::handle priority) {
  return PyHandle(group.send_async(import_tensor(tensor), to_int(to, "to"),
                                   {to_int(tag, "tag"), to_int(priority, "priority")}));
}

PyHandle recv_async(Group& group, nb::handle out, nb::handle source, nb::handle tag) {
  const auto from = source.is_none() ? std::nullopt : std::optional(to_int(source, "source"));
  return PyHandle(group.recv_async(import_tensor(out), from, to_int(tag, "tag")));
}

void bind_compression(nb::module_& module) {
  nb::class_<Compression>(module, "Compression", nb::is_final(),
                          "A codec and its parameter, read from text such as \"topk:0.01\".")
      .def(
          "__init__",
          [](Compression* self, std::string_view spec) {
            new (self) Compression(Compression::parse(spec));
          },
          nb::arg("spec"))
      .def_prop_ro("enabled", &Compression::enabled)
      .def_prop_ro("keeps_residual", &Compression::keeps_residual)
      .def("__str__", [](const Compression& self) { return to_string(self); })
      .def("__repr__",
           [](const Compression& self) { return "Compression('" + to_string(self) + "')"; })
      .def(
          "__eq__", [](const Compression& self, const Compression& other) { return self == other; },
          nb::is_operator())
      .def("__hash__",
           [](const Compression& self) { return std::hash<std::string>()(to_string(self)); })
      .def("__reduce__", [](const Compression& self) {
        return nb::make_tuple(nb::type<Compression>(), nb::make_tuple(to_string(self)));
      });
}

}  // namespace

void bind_group(nb::module_& module) {
  bind_compression(module);
  module.attr("SKETCH_SIZE") = kSketchSize;

  // None must reach import_tensor, which explains what it wanted instead.
  const auto any = nb::arg().none();
  const nb::arg value;
  nb::class_<Group> group(module, "Group");
  group.def("rank", &Group::rank)
      .def("size", &Group::size)
      .def("ranks", &Group::ranks)
      .def("allreduce", &allreduce, any, any, value, value, value, value, value, any)
      .def("allreduce_async", &allreduce_async, any, any, value, value, value, value, value, any,
           nb::arg("in_norm") = false)
      .def("squared_norm_async", &squared_norm_async, value, value, any)
      .def("add_to_sketch", &add_to_sketch, any, any, value)
      .def("reduce_scatter_async", &reduce_scatter_async, any, any, value, value, value, value,
           value)
      .def("broadcast_async", &broadcast_async, any, any, value, value, value)
      .def("allgather_async", &allgather_async, any, any, value, value)
      .def("alltoall_async", &alltoall_async, any, any, value, value, value)
      .def("send_async", &send_async, any, any, any, any)
      .def("recv_async", &recv_async, any, any, any)
      .def("set_timeout", &Group::set_timeout, WithoutGil())
      .def("barrier", &Group::barrier, WithoutGil())
      .def("barrier_async", [](Group& self) { return PyHandle(self.barrier_async()); })
      .def("join", &Group::join, WithoutGil());
  bind_residuals(module, group);
}

}  // namespace gradwire::python

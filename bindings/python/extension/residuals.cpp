// _core.ResidualSet, and _core.Group's methods on residuals.
#include "gradwire/residuals.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/extension/bindings.hpp"
#include "bindings/python/extension/tensors.hpp"
#include "gradwire/error.hpp"

namespace gradwire::python {
namespace {

using Names = ResidualSet::Names;
using ArraysByName = std::map<std::string, nb::object>;

ArraysByName export_state(CompressionState&& state) {
  ArraysByName arrays;
  for (auto& [name, residual] : state) {
    const auto values = std::make_shared<std::vector<float>>(std::move(residual));
    TensorView tensor = view(*values);
    tensor.owner = values;
    arrays.emplace(name, export_tensor(tensor));
  }
  return arrays;
}

CompressionState import_state(const ArraysByName& arrays) {
  CompressionState state;
  for (const auto& [name, array] : arrays) {
    const TensorView tensor = import_tensor(array);
    if (tensor.dtype != DType::kFloat32 || tensor.device.kind != DeviceKind::kHost) {
      throw InvalidArgument("the residual of '" + name + "' must be a float32 array on the host");
    }
    std::vector<float>& residual = state[name];
    residual.resize(tensor.count());
    copy(tensor, reshape(view(residual), tensor.shape));
  }
  return state;
}

std::vector<ArraysByName> export_states(std::vector<CompressionState> states) {
  std::vector<ArraysByName> ranks;
  ranks.reserve(states.size());
  for (CompressionState& state : states) ranks.push_back(export_state(std::move(state)));
  return ranks;
}

std::vector<CompressionState> import_states(const std::vector<ArraysByName>& ranks) {
  std::vector<CompressionState> states;
  states.reserve(ranks.size());
  for (const ArraysByName& arrays : ranks) states.push_back(import_state(arrays));
  return states;
}

nb::tuple save(const ResidualSet& set, bool whole) {
  SavedResiduals saved = without_gil([&] { return set.save(whole); });
  std::optional<ArraysByName> others;
  if (saved.others) others = export_state(*std::move(saved.others));
  return nb::make_tuple(saved.rank, saved.size, export_state(std::move(saved.own)), others);
}

void load(ResidualSet& set, int rank, int size, const ArraysByName& own,
          const std::optional<ArraysByName>& others) {
  SavedResiduals saved{rank, size, import_state(own)};
  if (others) saved.others = import_state(*others);
  without_gil([&] { set.load(saved); });
}

}  // namespace

void bind_residuals(nb::module_& module, nb::class_<Group>& group) {
  group
      .def("compression_state",
           [](const Group& self, const Names& names) {
             return export_state(without_gil([&] { return self.compression_state(names); }));
           })
      .def("load_compression_state",
           [](Group& self, const ArraysByName& arrays) {
             CompressionState state = import_state(arrays);
             without_gil([&] { self.load_compression_state(std::move(state)); });
           })
      .def("release_compression_state", &Group::release_compression_state, WithoutGil())
      .def("gather_compression_state",
           [](Group& self, const Names& names, std::optional<int> root) {
             return export_states(
                 without_gil([&] { return self.gather_compression_state(names, root); }));
           })
      .def("load_gathered_compression_state",
           [](Group& self, const std::vector<ArraysByName>& ranks) {
             const std::vector<CompressionState> states = import_states(ranks);
             without_gil([&] { self.load_gathered_compression_state(states); });
           });

  nb::class_<ResidualSet>(module, "ResidualSet")
      .def(nb::init<const Group&, const std::string&>(), WithoutGil())
      .def("prefix", &ResidualSet::prefix)
      .def("commit", &ResidualSet::commit)
      .def("drop", &ResidualSet::drop)
      .def("release", &ResidualSet::release)
      .def("close", &ResidualSet::close)
      .def("save", &save)
      .def("load", &load)
      .def("gather",
           [](ResidualSet& self, std::optional<int> root) {
             return export_states(without_gil([&] { return self.gather(root); }));
           })
      .def("load_gathered", [](ResidualSet& self, const std::vector<ArraysByName>& ranks) {
        const std::vector<CompressionState> states = import_states(ranks);
        without_gil([&] { self.load_gathered(states); });
      });
}

}  // namespace gradwire::python

// _core.KVStore: the parameter server.
#include "gradwire/store.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/extension/bindings.hpp"
#include "bindings/python/extension/tensors.hpp"
#include "gradwire/runtime.hpp"

namespace gradwire::python {
namespace {

using Name = decltype(Key::name);
using ListCall = std::vector<Handle> (KVStore::*)(std::vector<Access>);

Key to_key(const Name& name) {
  return std::visit([](const auto& alternative) { return Key(alternative); }, name);
}

std::vector<Key> to_keys(const std::vector<Name>& names) {
  std::vector<Key> keys;
  keys.reserve(names.size());
  for (const Name& name : names) keys.push_back(to_key(name));
  return keys;
}

std::optional<TensorView> import_optional(nb::handle tensor) {
  return tensor.is_none() ? std::nullopt : std::optional(import_tensor(tensor));
}

/// `entry` is a tuple of a key, a gradient, an output, a priority, a PushKind, keep_sum and row
/// ids.
Access to_access(nb::handle entry, const std::optional<Compression>& compression) {
  return {to_key(nb::cast<Name>(entry[0])),
          import_optional(entry[1]),
          {nb::cast<int>(entry[3]), import_optional(entry[2]), compression,
           nb::cast<PushKind>(entry[4]), nb::cast<bool>(entry[5])},
          import_optional(entry[6])};
}

template <ListCall kCall>
nb::list start(KVStore& store, const nb::list& entries,
               const std::optional<Compression>& compression) {
  std::vector<Access> accesses;
  for (const nb::handle entry : entries) accesses.push_back(to_access(entry, compression));
  nb::list handles;
  for (Handle& handle : without_gil([&] { return (store.*kCall)(std::move(accesses)); })) {
    handles.append(PyHandle(std::move(handle)));
  }
  return handles;
}

PyHandle row_sparse_push_async(KVStore& store, const Name& key, nb::handle row_ids, nb::handle rows,
                               int priority, const std::optional<Compression>& compression) {
  const TensorView ids = import_tensor(row_ids);
  const TensorView values = import_tensor(rows);
  return PyHandle(without_gil([&] {
    return store.row_sparse_push_async(to_key(key), ids, values, {priority, {}, compression});
  }));
}

nb::tuple row_sparse_pull_async(KVStore& store, const Name& key, nb::handle row_ids, int priority) {
  const TensorView ids = import_tensor(row_ids);
  PendingRows pending =
      without_gil([&] { return store.row_sparse_pull_async(to_key(key), ids, {priority}); });
  return nb::make_tuple(export_tensor(pending.ids), PyHandle(std::move(pending.rows)));
}

template <Handle (KVStore::*kCall)(const Key&, TensorView, AccessOptions)>
PyHandle write_async(KVStore& store, const Name& key, nb::handle value, int priority) {
  const TensorView tensor = import_tensor(value);
  return PyHandle(without_gil([&] { return (store.*kCall)(to_key(key), tensor, {priority}); }));
}

PyHandle preview_async(KVStore& store, nb::handle entry) {
  const Access access = to_access(entry, std::nullopt);
  return PyHandle(without_gil([&] { return store.preview_async(access); }));
}

PyHandle pull_sum_async(KVStore& store, const Name& key, nb::handle out) {
  const TensorView tensor = import_tensor(out);
  return PyHandle(without_gil([&] { return store.pull_sum_async(to_key(key), {.out = tensor}); }));
}

void bind_collective_calls(nb::class_<KVStore>& store) {
  store
      .def(
          "init",
          [](KVStore& self, const Name& key, nb::handle value) {
            const TensorView tensor = import_tensor(value);
            without_gil([&] { self.init(to_key(key), tensor); });
          },
          nb::arg(), nb::arg().none())
      .def(
          "init_rows",
          [](KVStore& self, const Name& key, std::int64_t rows, std::int64_t width,
             const std::string& init, std::uint64_t seed, std::string_view dtype,
             std::optional<std::int64_t> zero_row) {
            self.init_rows(to_key(key), rows, width, {init, seed, parse_dtype(dtype), zero_row});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
          WithoutGil())
      .def(
          "set_optimizer",
          [](KVStore& self, std::string_view json) { self.set_optimizer(Optimizer::parse(json)); },
          WithoutGil())
      .def("set_learning_rate", &KVStore::set_learning_rate, WithoutGil())
      .def(
          "set_multipliers",
          [](KVStore& self, const std::vector<Name>& keys, double lr, double weight_decay) {
            self.set_multipliers(to_keys(keys), {lr, weight_decay});
          },
          WithoutGil())
      .def(
          "set_gradient_compression",
          [](KVStore& self, const Compression& codec,
             const std::optional<std::vector<Name>>& keys) {
            self.set_gradient_compression(codec,
                                          keys ? std::optional(to_keys(*keys)) : std::nullopt);
          },
          nb::arg(), nb::arg().none(), WithoutGil())
      .def(
          "save",
          [](KVStore& self, const std::string& folder, bool overwrite) {
            self.save(folder, {overwrite});
          },
          WithoutGil())
      .def("save_shard", &KVStore::save_shard, WithoutGil())
      .def(
          "load",
          [](KVStore& self, const std::string& folder, bool strict) {
            self.load(folder, {strict});
          },
          WithoutGil());
}

}  // namespace

void bind_store(nb::module_& module) {
  const auto any = nb::arg().none();
  const nb::arg value;
  nb::enum_<PushKind>(module, "PushKind")
      .value("TERM", PushKind::kTerm)
      .value("STAGED", PushKind::kStaged)
      .value("SUM", PushKind::kSum);
  nb::class_<KVStore> store(module, "KVStore", nb::is_final());
  store
      .def(
          "__init__",
          [](KVStore* self, Runtime& runtime, bool sync, std::optional<std::int64_t> staleness) {
            new (self) KVStore(runtime, {sync ? StoreMode::kSync : StoreMode::kAsync, staleness});
          },
          value, value, any, WithoutGil())
      .def("push_async", &start<&KVStore::push_async>, value, any)
      .def("pull_async", &start<&KVStore::pull_async>, value, any)
      .def("pushpull_async", &start<&KVStore::pushpull_async>, value, any)
      .def("row_sparse_push_async", &row_sparse_push_async, value, any, any, value, any)
      .def("row_sparse_pull_async", &row_sparse_pull_async, value, any, value)
      .def("overwrite_async", &write_async<&KVStore::overwrite_async>)
      .def("stage_async", &write_async<&KVStore::stage_async>)
      .def("preview_async", &preview_async)
      .def("pull_sum_async", &pull_sum_async)
      .def("compresses",
           [](const KVStore& self, const Name& key) {
             return self.gradient_compression(to_key(key)).enabled();
           })
      .def(
          "pushes_waiting",
          [](KVStore& self, const Name& key) { return self.pushes_waiting(to_key(key)); },
          WithoutGil())
      .def(
          "learning_rate",
          [](KVStore& self, const Name& key) { return self.learning_rate(to_key(key)); },
          WithoutGil())
      .def("close", &KVStore::close, WithoutGil())
      .def("optimizer",
           [](const KVStore& self) {
             const std::optional<Optimizer> optimizer = self.optimizer();
             return optimizer ? std::optional(to_string(*optimizer)) : std::nullopt;
           })
      .def("describe_keys", [](const KVStore& self) {
        nb::list keys;
        for (const KeyDescription& key : self.keys()) {
          keys.append(nb::make_tuple(key.key.name, to_string(key.dtype), key.shape, key.table));
        }
        return keys;
      });
  bind_collective_calls(store);
  module.def("draw_row", [](std::int64_t row, std::int64_t width, const std::string& init,
                            std::uint64_t seed, std::string_view dtype) {
    return export_tensor(draw_row(row, width, {init, seed, parse_dtype(dtype)}));
  });
}

}  // namespace gradwire::python

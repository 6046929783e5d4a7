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
using Names = std::optional<std::vector<Name>>;
using Limits = std::tuple<std::int64_t, std::optional<std::int64_t>, std::optional<std::int64_t>>;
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

std::optional<std::vector<Key>> to_keys(const Names& names) {
  return names ? std::optional(to_keys(*names)) : std::nullopt;
}

RowLimits to_limits(const Limits& limits) {
  const auto& [admit_after, evict_after_rounds, max_rows] = limits;
  return {admit_after, evict_after_rounds, max_rows};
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

/// Each entry is a tuple of a key, row ids and a priority.
nb::list row_sparse_pull_async(KVStore& store, const nb::list& entries) {
  std::vector<Access> accesses;
  for (const nb::handle entry : entries) {
    Access& access = accesses.emplace_back(Access{to_key(nb::cast<Name>(entry[0]))});
    access.row_ids = import_tensor(entry[1]);
    access.options.priority = nb::cast<int>(entry[2]);
  }
  nb::list pulls;
  for (PendingRows& pending : without_gil([&] { return store.row_sparse_pull_async(accesses); })) {
    pulls.append(nb::make_tuple(export_tensor(pending.ids), PyHandle(std::move(pending.rows))));
  }
  return pulls;
}

void init_rows(KVStore& store, const Name& key, std::optional<std::int64_t> rows,
               std::int64_t width, const std::string& init, std::uint64_t seed,
               std::optional<std::string_view> dtype, std::optional<std::int64_t> zero_row,
               const Limits& limits, nb::handle weight, nb::handle weight_ids) {
  TableOptions options{.init = init,
                       .seed = seed,
                       .zero_row = zero_row,
                       .limits = to_limits(limits),
                       .weight = import_optional(weight),
                       .weight_ids = import_optional(weight_ids)};
  if (options.weight) options.dtype = options.weight->dtype;
  if (dtype) options.dtype = parse_dtype(*dtype);
  without_gil([&] { store.init_rows(to_key(key), rows, width, options); });
}

void bind_reading_out(nb::class_<KVStore>& store) {
  store
      .def(
          "row_counts",
          [](KVStore& self, const Name& key) {
            const RowCounts counts = self.row_counts(to_key(key));
            return std::tuple(counts.held, counts.admitted, counts.evicted);
          },
          WithoutGil())
      .def(
          "row_limits",
          [](KVStore& self, const Name& key) {
            const RowLimits limits = self.row_limits(to_key(key));
            return Limits(limits.admit_after, limits.evict_after_rounds, limits.max_rows);
          },
          WithoutGil())
      .def("row_ids",
           [](KVStore& self, const Name& key) {
             return export_tensor(without_gil([&] { return self.row_ids(to_key(key)); }));
           })
      .def(
          "export_values",
          [](KVStore& self, const std::string& path, const Names& keys) {
            self.export_values(path, to_keys(keys));
          },
          nb::arg(), nb::arg().none(), WithoutGil());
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
  const auto any = nb::arg().none();
  const nb::arg value;
  store
      .def(
          "init",
          [](KVStore& self, const Name& key, nb::handle first) {
            const TensorView tensor = import_tensor(first);
            without_gil([&] { self.init(to_key(key), tensor); });
          },
          nb::arg(), nb::arg().none())
      .def("init_rows", &init_rows, value, any, value, value, value, any, any, value, any, any)
      .def(
          "set_row_limits",
          [](KVStore& self, const Name& key, const Limits& limits) {
            self.set_row_limits(to_key(key), to_limits(limits));
          },
          WithoutGil())
      .def(
          "set_optimizer",
          [](KVStore& self, std::string_view json, const Names& keys) {
            self.set_optimizer(Optimizer::parse(json), to_keys(keys));
          },
          value, any, WithoutGil())
      .def(
          "set_learning_rate",
          [](KVStore& self, double lr, const Names& keys) {
            self.set_learning_rate(lr, to_keys(keys));
          },
          value, any, WithoutGil())
      .def(
          "set_multipliers",
          [](KVStore& self, const std::vector<Name>& keys, double lr, double weight_decay) {
            self.set_multipliers(to_keys(keys), {lr, weight_decay});
          },
          WithoutGil())
      .def(
          "set_gradient_compression",
          [](KVStore& self, const Compression& codec, const Names& keys) {
            self.set_gradient_compression(codec, to_keys(keys));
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
      .def("row_sparse_pull_async", &row_sparse_pull_async)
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
      .def("has_optimizer", [](const KVStore& self,
                               const Name& key) { return self.optimizer(to_key(key)).has_value(); })
      .def("has_clip_norm",
           [](const KVStore& self, const Name& key) {
             const auto optimizer = self.optimizer(to_key(key));
             return optimizer && optimizer->clip_norm;
           })
      .def(
          "optimizer",
          [](const KVStore& self, const std::optional<Name>& key) {
            const auto optimizer = self.optimizer(key ? std::optional(to_key(*key)) : std::nullopt);
            return optimizer ? std::optional(to_string(*optimizer)) : std::nullopt;
          },
          any)
      .def("describe_keys", [](const KVStore& self) {
        nb::list keys;
        for (const KeyDescription& key : self.keys()) {
          keys.append(nb::make_tuple(key.key.name, to_string(key.dtype), key.shape, key.table,
                                     key.unbounded));
        }
        return keys;
      });
  bind_collective_calls(store);
  bind_reading_out(store);
  module.def("draw_row", [](std::int64_t row, std::int64_t width, const std::string& init,
                            std::uint64_t seed, std::string_view dtype) {
    return export_tensor(draw_row(row, width, {init, seed, parse_dtype(dtype)}));
  });
}

}  // namespace gradwire::python

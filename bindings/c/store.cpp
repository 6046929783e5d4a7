// The C ABI's parameter server.
#include "gradwire/store.h"

#include <algorithm>

#include "bindings/c/boundary.hpp"
#include "gradwire/store.hpp"

using namespace gradwire;
using namespace gradwire::c_abi;

struct gw_store {
  KVStore store;
};

namespace {

// Which tensors of a gw_access a call uses.
struct Direction {
  bool pushes;
  bool pulls;
};
constexpr Direction kPush{true, false};
constexpr Direction kPull{false, true};
constexpr Direction kPushPull{true, true};

KVStore& kv(gw_store* store) { return not_null(store, "store")->store; }

Key key_from(gw_key key) { return key.name == nullptr ? Key(key.number) : Key(key.name); }

std::optional<int64_t> bound_from(int64_t bound) {
  return bound == GW_UNBOUNDED ? std::nullopt : std::optional(bound);
}

StoreOptions options_from(const gw_store_options* options) {
  StoreOptions result;
  if (options == nullptr) return result;
  const gw_store_options& given = read(options, "options");
  if (given.mode != GW_STORE_SYNC && given.mode != GW_STORE_ASYNC) {
    throw InvalidArgument("the mode must be GW_STORE_SYNC or GW_STORE_ASYNC");
  }
  if (given.mode == GW_STORE_ASYNC) result.mode = StoreMode::kAsync;
  if (given.staleness != -1) result.staleness = given.staleness;
  return result;
}

Access access_from(const gw_access* access, Direction direction, bool blocking) {
  const gw_access& given = read(access, "access");
  if (given.reserved != 0) throw InvalidArgument("the reserved field of an access must be zero");
  Access result{.key = key_from(given.key), .options = {.priority = given.priority}};
  if (direction.pushes) {
    result.gradient = view_from(given.gradient, "gradient");
    if (given.compression != nullptr) {
      result.options.compression = Compression::parse(given.compression);
    }
  }
  if (direction.pulls) result.options.out = out_from(given.out, blocking);
  return result;
}

using ListCall = std::vector<Handle> (KVStore::*)(std::vector<Access>);

gw_status submit(ListCall call, Direction direction, gw_store* store, const gw_access* accesses,
                 size_t count, gw_handle** handles) {
  if (handles != nullptr) std::fill_n(handles, count, nullptr);
  return guarded([&] {
    std::vector<Access> list;
    // The caller's gw_access may be longer than ours, so its own size is the array's stride.
    for (const gw_access* access = accesses; list.size() < count;) {
      list.push_back(access_from(access, direction, handles == nullptr));
      access = reinterpret_cast<const gw_access*>(reinterpret_cast<const std::byte*>(access) +
                                                  access->struct_size);
    }
    const std::vector<Handle> operations = (kv(store).*call)(std::move(list));

    // A blocking call returns only once no operation can touch the caller's memory.
    std::exception_ptr first_error;
    for (std::size_t i = 0; i < operations.size(); ++i) {
      try {
        deliver(operations[i], handles == nullptr ? nullptr : &handles[i]);
      } catch (const Error&) {
        if (!first_error) first_error = std::current_exception();
      }
    }
    if (first_error) std::rethrow_exception(first_error);
  });
}

}  // namespace

gw_status gw_store_create(gw_runtime* runtime, const gw_store_options* options, gw_store** store) {
  return guarded([&] {
    *not_null(store, "store") = nullptr;
    *store = new gw_store{KVStore(not_null(runtime, "runtime")->runtime, options_from(options))};
  });
}

gw_status gw_store_close(gw_store* store) {
  return guarded([&] { kv(store).close(); });
}

void gw_store_destroy(gw_store* store) { delete store; }

gw_status gw_store_init(gw_store* store, gw_key key, const gw_tensor* value) {
  return guarded([&] { kv(store).init(key_from(key), view_from(value, "value")); });
}

gw_status gw_store_init_rows(gw_store* store, gw_key key, int64_t rows, int64_t width,
                             int32_t dtype, const char* init, uint64_t seed) {
  return guarded([&] {
    kv(store).init_rows(key_from(key), bound_from(rows), width,
                        {.init = not_null(init, "init"), .seed = seed, .dtype = dtype_from(dtype)});
  });
}

gw_status gw_store_set_optimizer(gw_store* store, const char* json) {
  return guarded([&] { kv(store).set_optimizer(Optimizer::parse(not_null(json, "json"))); });
}

gw_status gw_store_set_key_optimizer(gw_store* store, gw_key key, const char* json) {
  return guarded([&] {
    kv(store).set_optimizer(Optimizer::parse(not_null(json, "json")), std::vector{key_from(key)});
  });
}

gw_status gw_store_set_row_limits(gw_store* store, gw_key key, int64_t admit_after,
                                  int64_t evict_after_rounds, int64_t max_rows) {
  return guarded([&] {
    kv(store).set_row_limits(key_from(key),
                             {admit_after, bound_from(evict_after_rounds), bound_from(max_rows)});
  });
}

gw_status gw_store_set_learning_rate(gw_store* store, double lr) {
  return guarded([&] { kv(store).set_learning_rate(lr); });
}

gw_status gw_store_set_multipliers(gw_store* store, gw_key key, double lr, double weight_decay) {
  return guarded([&] { kv(store).set_multipliers({key_from(key)}, {lr, weight_decay}); });
}

gw_status gw_store_set_gradient_compression(gw_store* store, const char* compression) {
  return guarded([&] {
    kv(store).set_gradient_compression(Compression::parse(not_null(compression, "compression")));
  });
}

gw_status gw_store_save(gw_store* store, const char* folder) {
  return gw_store_save_with(store, folder, /*overwrite=*/0);
}

gw_status gw_store_load(gw_store* store, const char* folder) {
  return gw_store_load_with(store, folder, /*strict=*/1);
}

gw_status gw_store_save_with(gw_store* store, const char* folder, int overwrite) {
  return guarded([&] { kv(store).save(not_null(folder, "folder"), {overwrite != 0}); });
}

gw_status gw_store_load_with(gw_store* store, const char* folder, int strict) {
  return guarded([&] { kv(store).load(not_null(folder, "folder"), {strict != 0}); });
}

gw_status gw_store_push(gw_store* store, const gw_access* accesses, size_t count,
                        gw_handle** handles) {
  return submit(&KVStore::push_async, kPush, store, accesses, count, handles);
}

gw_status gw_store_pull(gw_store* store, const gw_access* accesses, size_t count,
                        gw_handle** handles) {
  return submit(&KVStore::pull_async, kPull, store, accesses, count, handles);
}

gw_status gw_store_pushpull(gw_store* store, const gw_access* accesses, size_t count,
                            gw_handle** handles) {
  return submit(&KVStore::pushpull_async, kPushPull, store, accesses, count, handles);
}

gw_status gw_store_row_sparse_push(gw_store* store, const gw_access* access,
                                   const gw_tensor* row_ids, gw_handle** handle) {
  if (handle != nullptr) *handle = nullptr;
  return guarded([&] {
    const Access push = access_from(access, kPush, handle == nullptr);
    deliver(kv(store).row_sparse_push_async(push.key, view_from(row_ids, "row_ids"), *push.gradient,
                                            push.options),
            handle);
  });
}

gw_status gw_store_row_sparse_pull(gw_store* store, const gw_access* access,
                                   const gw_tensor* row_ids, gw_handle** handle) {
  if (handle != nullptr) *handle = nullptr;
  return guarded([&] {
    const Access pull = access_from(access, kPull, handle == nullptr);
    PendingRows pending =
        kv(store).row_sparse_pull_async(pull.key, view_from(row_ids, "row_ids"), pull.options);
    deliver(std::move(pending.rows), handle);
    if (handle != nullptr) (*handle)->row_ids = std::move(pending.ids);
  });
}

gw_status gw_handle_row_ids(const gw_handle* handle, gw_tensor* ids) {
  return guarded([&] {
    if (!not_null(handle, "handle")->row_ids) {
      throw InvalidArgument("only the handle of a row-sparse pull has row ids");
    }
    write(ids, describe(*handle->row_ids), "ids");
  });
}

gw_status gw_store_row_counts(gw_store* store, gw_key key, int64_t* held, int64_t* admitted,
                              int64_t* evicted) {
  return guarded([&] {
    const RowCounts counts = kv(store).row_counts(key_from(key));
    *not_null(held, "held") = counts.held;
    *not_null(admitted, "admitted") = counts.admitted;
    *not_null(evicted, "evicted") = counts.evicted;
  });
}

gw_status gw_store_export_values(gw_store* store, const char* path) {
  return guarded([&] { kv(store).export_values(not_null(path, "path")); });
}

gw_status gw_store_learning_rate(gw_store* store, gw_key key, double* lr) {
  return guarded([&] { *not_null(lr, "lr") = kv(store).learning_rate(key_from(key)); });
}

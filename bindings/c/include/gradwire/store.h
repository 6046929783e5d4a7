// The parameter server in gradwire's stable C ABI. gradwire/store.hpp describes the operations.
#ifndef GRADWIRE_STORE_H
#define GRADWIRE_STORE_H

#include "gradwire/gradwire.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gw_store gw_store;

/// The string `name`, or the integer `number` if `name` is null.
typedef struct gw_key {
  const char* name;
  int64_t number;
} gw_key;

enum { GW_STORE_SYNC = 0, GW_STORE_ASYNC = 1 };

typedef struct gw_store_options {
  size_t struct_size;
  int64_t mode;
  /// For GW_STORE_ASYNC: how many pushes a worker may lead the slowest by, or -1 for no bound.
  int64_t staleness;
} gw_store_options;

#define GW_STORE_OPTIONS_INIT \
  { sizeof(gw_store_options), GW_STORE_SYNC, -1 }

/// Collective. `options` may be null. Destroy a store before its runtime.
gw_status gw_store_create(gw_runtime* runtime, const gw_store_options* options, gw_store** store);
/// Waits for this worker's operations, after which it holds no round up.
gw_status gw_store_close(gw_store* store);
/// Without gw_store_close first, this worker counts as lost.
void gw_store_destroy(gw_store* store);

// Collective calls, which every rank makes in the same order with the same arguments

/// Makes a dense key with rank 0's value.
gw_status gw_store_init(gw_store* store, gw_key key, const gw_tensor* value);
/// As the rows of a table: any 64-bit id has one. As a limit: there is none.
#define GW_UNBOUNDED INT64_MIN
/// Builds a table on its shards. `init` is "zeros", "normal:STD" or "uniform:A".
gw_status gw_store_init_rows(gw_store* store, gw_key key, int64_t rows, int64_t width,
                             int32_t dtype, const char* init, uint64_t seed);
gw_status gw_store_set_row_limits(gw_store* store, gw_key key, int64_t admit_after,
                                  int64_t evict_after_rounds, int64_t max_rows);
/// For example {"type": "sgd", "lr": 0.1, "schedule": {"type": "cosine", "decay_steps": 100}}.
gw_status gw_store_set_optimizer(gw_store* store, const char* json);
/// Gives one key an optimizer of its own.
gw_status gw_store_set_key_optimizer(gw_store* store, gw_key key, const char* json);
gw_status gw_store_set_learning_rate(gw_store* store, double lr);
gw_status gw_store_set_multipliers(gw_store* store, gw_key key, double lr, double weight_decay);
/// The codec of dense pushes, such as "2bit:0.5" or "none".
gw_status gw_store_set_gradient_compression(gw_store* store, const char* compression);
/// Refuses to replace a checkpoint that is damaged, is newer, or has keys that this store lacks.
gw_status gw_store_save(gw_store* store, const char* folder);
/// Refuses a checkpoint that lacks one of this store's keys.
gw_status gw_store_load(gw_store* store, const char* folder);
/// The same two, which with `overwrite` 1 and `strict` 0 do not refuse those.
gw_status gw_store_save_with(gw_store* store, const char* folder, int overwrite);
gw_status gw_store_load_with(gw_store* store, const char* folder, int strict);

// Pushes and pulls

/// One key's part in a push or a pull.
typedef struct gw_access {
  size_t struct_size;
  gw_key key;
  /// What a push sends.
  const gw_tensor* gradient;
  /// Receives what is pulled. A call with handles allocates it if this is null.
  const gw_tensor* out;
  /// Null, or a codec that replaces the store's for this push.
  const char* compression;
  /// Higher goes first.
  int32_t priority;
  /// Zero.
  int32_t reserved;
} gw_access;

#define GW_ACCESS_INIT(key, gradient, out) \
  { sizeof(gw_access), key, (gradient), (out), NULL, 0, 0 }

/// These take an array of `count` accesses. With null `handles` they block; otherwise they return
/// at once, and write `count` handles.
gw_status gw_store_push(gw_store* store, const gw_access* accesses, size_t count,
                        gw_handle** handles);
gw_status gw_store_pull(gw_store* store, const gw_access* accesses, size_t count,
                        gw_handle** handles);
gw_status gw_store_pushpull(gw_store* store, const gw_access* accesses, size_t count,
                            gw_handle** handles);

/// The gradient holds a row for each of `row_ids`; repeated rows are summed.
gw_status gw_store_row_sparse_push(gw_store* store, const gw_access* access,
                                   const gw_tensor* row_ids, gw_handle** handle);
/// Pulls the rows of the sorted, unique `row_ids`.
gw_status gw_store_row_sparse_pull(gw_store* store, const gw_access* access,
                                   const gw_tensor* row_ids, gw_handle** handle);
/// Describes those int64 ids, as gw_handle_output does their rows. Never blocks.
gw_status gw_handle_row_ids(const gw_handle* handle, gw_tensor* ids);

/// The rows that a table holds, and has admitted and evicted.
gw_status gw_store_row_counts(gw_store* store, gw_key key, int64_t* held, int64_t* admitted,
                              int64_t* evicted);
/// Replaces `path` with a safetensors file of every key's values. One rank is enough.
gw_status gw_store_export_values(gw_store* store, const char* path);

/// The rate of the key's next update.
gw_status gw_store_learning_rate(gw_store* store, gw_key key, double* lr);

#ifdef __cplusplus
}
#endif

#endif  // GRADWIRE_STORE_H

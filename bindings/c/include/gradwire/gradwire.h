// gradwire's stable C ABI, for plugins and other languages. The C++ headers of the same names
// describe the operations; the parameter server is in gradwire/store.h.
//
// A struct that may grow starts with its own size, which its GW_*_INIT macro fills in. Fields,
// constants and functions are only ever added, so a program keeps working on a newer library.
// Any thread may call any function, and no exception leaves one.
#ifndef GRADWIRE_GRADWIRE_H
#define GRADWIRE_GRADWIRE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t gw_status;
enum {
  GW_OK = 0,
  /// Refused on this rank. Nothing was sent, and the runtime stays usable.
  GW_INVALID_ARGUMENT = 1,
  /// After shutdown, or in a forked child.
  GW_STATE_ERROR = 2,
  /// The ranks described one operation differently. The runtime stays usable.
  GW_MISMATCH_ERROR = 3,
  /// The operation needs a rank that has shut down or aborted.
  GW_PEER_ERROR = 4,
  /// These two are fatal: every pending and later call fails alike.
  GW_TIMEOUT_ERROR = 5,
  GW_TRANSPORT_ERROR = 6,
  GW_CHECKPOINT_ERROR = 7,
  /// Fatal too, if it ends an operation that had begun.
  GW_OUT_OF_MEMORY = 8,
  GW_OTHER_ERROR = 9,
};

/// Why this thread's latest failed call failed. Valid until its next failure; never null.
const char* gw_last_error(void);
/// The library's version, such as "0.1.0".
const char* gw_version(void);

// Tensors

enum {
  GW_FLOAT16 = 0,
  GW_BFLOAT16 = 1,
  GW_FLOAT32 = 2,
  GW_FLOAT64 = 3,
  GW_INT8 = 4,
  GW_UINT8 = 5,
  GW_INT16 = 6,
  GW_INT32 = 7,
  GW_INT64 = 8,
  GW_BOOL = 9,
};
enum { GW_HOST = 0, GW_CUDA = 1 };

/// A view of the caller's memory. A call copies the struct, the shape and the strides, but not the
/// data, which must stay valid and untouched until the operation ends.
typedef struct gw_tensor {
  size_t struct_size;
  void* data;
  int32_t dtype;
  int32_t ndim;
  const int64_t* shape;
  /// In elements. Null means row-major and dense.
  const int64_t* strides;
  int32_t device_kind;
  int32_t device_index;
  /// Optional, as a pair: they count gradwire's references to `data`, which lets the network use
  /// it directly. `release` may run on any thread, and must not block or call gradwire. After a
  /// fatal error in mid-transfer it never runs, because MPI cannot cancel a transfer.
  void (*retain)(void* owner);
  void (*release)(void* owner);
  void* owner;
  /// On a GPU: the cudaStream_t that computes or uses the tensor; null is the default stream.
  void* stream;
  /// A recorded cudaEvent_t to wait for instead. Keep it, as it is, until the operation ends.
  void* event;
} gw_tensor;

/// A dense tensor on the host.
#define GW_TENSOR_INIT(data, dtype, ndim, shape)                                                   \
  {                                                                                                \
    sizeof(gw_tensor), (data), (dtype), (ndim), (shape), NULL, GW_HOST, 0, NULL, NULL, NULL, NULL, \
        NULL                                                                                       \
  }

// The runtime

typedef struct gw_runtime gw_runtime;
typedef struct gw_group gw_group;

typedef struct gw_options {
  size_t struct_size;
  /// Null, or a null-terminated list such as {"slice_bytes=256K", "timeout_seconds=60", NULL}.
  const char* const* settings;
  /// Null for MPI_COMM_WORLD, or a communicator as MPI_Comm_c2f gives it.
  const int* communicator;
} gw_options;

#define GW_OPTIONS_INIT \
  { sizeof(gw_options), NULL, NULL }

/// Collective. Initialises MPI unless the program has. `options` may be null.
gw_status gw_init(const gw_options* options, gw_runtime** runtime);
/// Leaves the job, and blocks until the other ranks have too.
gw_status gw_shutdown(gw_runtime* runtime);
/// Ends the job: every pending and later call fails on every rank, with `reason`.
gw_status gw_abort(gw_runtime* runtime, const char* reason);
/// Shuts down if need be, and frees. Like every destroy function, it accepts null.
void gw_runtime_destroy(gw_runtime* runtime);

/// The group of all ranks, which belongs to the runtime.
gw_group* gw_world(gw_runtime* runtime);

/// These give -1 for null. gw_rank also does for a group that this rank is not in.
int gw_rank(const gw_group* group);
int gw_size(const gw_group* group);
int gw_local_rank(const gw_runtime* runtime);
int gw_local_size(const gw_runtime* runtime);
int gw_cross_rank(const gw_runtime* runtime);
int gw_cross_size(const gw_runtime* runtime);

/// Collective over the whole job, with the same `ranks` everywhere.
gw_status gw_new_group(gw_runtime* runtime, const int* ranks, size_t count, gw_group** group);
/// Collective over the whole job. Waits for the group's operations; later ones fail.
gw_status gw_remove_group(gw_runtime* runtime, gw_group* group);
/// How long this rank lets the group's operations wait, in place of the job's timeout; 0 for ever.
gw_status gw_set_timeout(gw_group* group, double seconds);
/// Frees what gw_new_group returned, removed or not. It ignores the world.
void gw_group_destroy(gw_group* group);

typedef struct gw_stats {
  size_t struct_size;
  uint64_t bytes_sent;
  uint64_t bytes_sent_between_hosts;
  uint64_t bytes_before_compression;
  uint64_t bytes_after_compression;
  uint64_t operations;
  double seconds_blocked;
  /// The rank that was most often the last to submit, or -1 as yet, and in what share of cases.
  int most_often_last;
  double share_last;
} gw_stats;

#define GW_STATS_INIT \
  { sizeof(gw_stats), 0, 0, 0, 0, 0, 0, -1, 0 }

/// This rank's counters since gw_init.
gw_status gw_get_stats(const gw_runtime* runtime, gw_stats* stats);

// Handles

typedef struct gw_handle gw_handle;

/// Blocks until the operation ends, and returns its status.
gw_status gw_handle_wait(const gw_handle* handle);
/// Returns once the operation's work is queued on the GPU, having made the cudaStream_t `stream`
/// wait for it. An error that comes later is returned by gw_handle_wait.
gw_status gw_handle_wait_on(const gw_handle* handle, void* stream);
/// Sets `done` to whether the operation has ended, well or badly. Never blocks.
gw_status gw_handle_test(const gw_handle* handle, int* done);
/// Waits, then describes the result in `output`, whose struct_size must be set. The pointers in it
/// are valid until the handle is destroyed.
gw_status gw_handle_output(gw_handle* handle, gw_tensor* output);
/// Waits, then writes the rows that each of the `count` ranks gave to an allgather or alltoall.
gw_status gw_handle_received_splits(const gw_handle* handle, int64_t* splits, size_t count);
/// Waits, then gives the position of the rank that a gw_recv got its values from.
gw_status gw_handle_sender(const gw_handle* handle, int* sender);

/// `message` is "" with GW_OK, and is valid during the call.
typedef void (*gw_callback)(gw_status status, const char* message, void* context);
/// Calls `callback` once, when the operation ends: at once if it has. It runs on the thread that
/// drives communication, so it must be short. It may submit operations, but must not wait for one.
gw_status gw_handle_on_done(const gw_handle* handle, gw_callback callback, void* context);

/// Cancels neither the operation nor its callbacks.
void gw_handle_destroy(gw_handle* handle);

// Collectives

enum { GW_SUM = 0, GW_AVERAGE = 1, GW_MIN = 2, GW_MAX = 3, GW_PRODUCT = 4 };

typedef struct gw_op_options {
  size_t struct_size;
  /// Ranks match operations by name, in any order. Those with none match by call order.
  const char* name;
  /// Higher goes first.
  int32_t priority;
  /// The rest are for reductions, which give postscale * op(prescale * input).
  int32_t op;
  double prescale;
  double postscale;
  /// Null, or for an allreduce a codec such as "fp16" or "topk:0.01".
  const char* compression;
} gw_op_options;

#define GW_OP_OPTIONS_INIT \
  { sizeof(gw_op_options), NULL, 0, GW_SUM, 1.0, 1.0, NULL }

/// In each of these `out` may be `input`, and `options` may be null. With a null `handle` the call
/// blocks. Otherwise it returns at once, and `out` may be null to have the result allocated.
gw_status gw_allreduce(gw_group* group, const gw_tensor* input, const gw_tensor* out,
                       const gw_op_options* options, gw_handle** handle);
gw_status gw_reduce_scatter(gw_group* group, const gw_tensor* input, const gw_tensor* out,
                            const gw_op_options* options, gw_handle** handle);
gw_status gw_broadcast(gw_group* group, const gw_tensor* input, const gw_tensor* out, int root,
                       const gw_op_options* options, gw_handle** handle);
gw_status gw_allgather(gw_group* group, const gw_tensor* input, const gw_tensor* out,
                       const gw_op_options* options, gw_handle** handle);
/// `splits` has the rows for each of the group's ranks, or is null for equal shares.
gw_status gw_alltoall(gw_group* group, const gw_tensor* input, const gw_tensor* out,
                      const int64_t* splits, const gw_op_options* options, gw_handle** handle);
gw_status gw_barrier(gw_group* group, gw_handle** handle);

enum { GW_ANY_RANK = -1 };
/// Only the two ranks take part. The n-th send of a tag to a rank meets its n-th recv of that tag
/// from this one, which must have as many elements of the same type. `from` may be GW_ANY_RANK.
gw_status gw_send(gw_group* group, const gw_tensor* input, int to, int tag, int32_t priority,
                  gw_handle** handle);
gw_status gw_recv(gw_group* group, const gw_tensor* out, int from, int tag, gw_handle** handle);

/// gw_allreduce of a named floating-point tensor, which gw_squared_norm may then list.
gw_status gw_allreduce_in_norm(gw_group* group, const gw_tensor* input, const gw_tensor* out,
                               const gw_op_options* options, gw_handle** handle);
/// The sum of the squares of the results of the latest gw_allreduce_in_norm under each of `count`
/// names, which need not have ended. `out` is a float64 scalar, and `name` may be null.
gw_status gw_squared_norm(gw_group* group, const char* const* members, size_t count,
                          const char* name, const gw_tensor* out, gw_handle** handle);

enum { GW_SKETCH_SIZE = 8192 };

/// Adds `tensor` into `sketch`, GW_SKETCH_SIZE float32 values, on this rank alone. Sketches add up
/// as their tensors do, and have nearly their norm. Each tensor needs its own `seed` on all ranks.
gw_status gw_add_to_sketch(const gw_group* group, const gw_tensor* sketch, const gw_tensor* tensor,
                           uint64_t seed);
/// Declares this rank out of data, and blocks until every rank has. `last_rank` may be null.
gw_status gw_join(gw_group* group, int* last_rank);

// This rank's residuals, by tensor name

/// Sets `count` to the residual's length, 0 if there is none, and copies it unless `values` is
/// null.
gw_status gw_get_residual(const gw_group* group, const char* name, float* values, size_t capacity,
                          size_t* count);
gw_status gw_set_residual(gw_group* group, const char* name, const float* values, size_t count);
/// Frees the residual of `name`, or all for null.
gw_status gw_release_residual(gw_group* group, const char* name);

// The residuals of one optimizer, which take effect with its steps: see gradwire/residuals.hpp.
// Names here are without the set's prefix, and a null name means all.

typedef struct gw_residual_set gw_residual_set;

gw_status gw_residual_set_create(const gw_group* group, const char* kind, gw_residual_set** set);
void gw_residual_set_destroy(gw_residual_set* set);
/// What the names of the set's allreduces must start with. Valid as long as the set.
const char* gw_residual_set_prefix(const gw_residual_set* set);
gw_status gw_residual_set_commit(gw_residual_set* set, double weight);
gw_status gw_residual_set_drop(gw_residual_set* set, const char* name);
gw_status gw_residual_set_release(gw_residual_set* set, const char* name);

typedef struct gw_saved_residual {
  const char* name;
  size_t count;
  /// The residual of the rank that saved, and the sum of the other ranks'.
  const float* own;
  const float* others;
} gw_saved_residual;

/// `residual` is valid during the call.
typedef void (*gw_residual_visitor)(const gw_saved_residual* residual, void* context);
/// Not collective. Collects a whole checkpoint, and then calls `visit` with each residual in it.
gw_status gw_residual_set_save(const gw_residual_set* set, gw_residual_visitor visit,
                               void* context);
/// Not collective. Replaces the set's residuals with those that `rank` of `size` ranks saved.
gw_status gw_residual_set_load(gw_residual_set* set, int rank, int size,
                               const gw_saved_residual* residuals, size_t count);

#ifdef __cplusplus
}
#endif

#endif  // GRADWIRE_GRADWIRE_H

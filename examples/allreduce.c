// Sums a vector over the ranks through the C ABI, then gathers a different number of rows from
// each.
//
//   mpirun -n 2 --bind-to none build/bin/example-allreduce-c
#include <gradwire/gradwire.h>
#include <stdio.h>
#include <stdlib.h>

static gw_runtime* runtime;

static void check(gw_status status) {
  if (status == GW_OK) return;
  fprintf(stderr, "%s\n", gw_last_error());
  if (runtime != NULL) gw_abort(runtime, "the example failed");
  exit(EXIT_FAILURE);
}

int main(void) {
  check(gw_init(NULL, &runtime));
  gw_group* world = gw_world(runtime);
  const int rank = gw_rank(world);

  // With no handle, a call blocks.
  float values[] = {1, (float)rank};
  const int64_t length = 2;
  const gw_tensor tensor = GW_TENSOR_INIT(values, GW_FLOAT32, 1, &length);
  gw_op_options options = GW_OP_OPTIONS_INIT;
  options.name = "values";
  check(gw_allreduce(world, &tensor, &tensor, &options, NULL));

  // With a handle it returns at once, and can allocate a result whose size is not yet known.
  const int64_t rows = rank == 0 ? 2 : 1;
  const gw_tensor part = GW_TENSOR_INIT(values, GW_FLOAT32, 1, &rows);
  gw_tensor gathered = GW_TENSOR_INIT(NULL, 0, 0, NULL);
  gw_handle* handle = NULL;
  check(gw_allgather(world, &part, NULL, NULL, &handle));
  check(gw_handle_output(handle, &gathered));

  if (rank == 0) {
    printf("%d ranks: sums %g and %g, %d rows gathered\n", gw_size(world), values[0], values[1],
           (int)gathered.shape[0]);
  }
  gw_handle_destroy(handle);
  gw_runtime_destroy(runtime);
  return EXIT_SUCCESS;
}

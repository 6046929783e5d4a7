// Preloaded into gradwire-bench, it spoils one value of each sum that a compressed result is
// compared with, to prove that a difference is noticed.
#include <mpi.h>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): they differ between MPIs
int MPI_Allreduce(const void* in, void* out, int count, MPI_Datatype type, MPI_Op op,
                  MPI_Comm communicator) {
  const int status = PMPI_Allreduce(in, out, count, type, op, communicator);
  if (type == MPI_FLOAT && count > 0) static_cast<float*>(out)[count - 1] += 0.01F;
  return status;
}

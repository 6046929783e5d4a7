#include "bench/harness/job.hpp"

#include <mpi.h>

#include <algorithm>
#include <climits>
#include <cstdlib>

#include "bench/harness/meters.hpp"
#include "gradwire/error.hpp"

// MPI_COMM_WORLD keeps its default error handler, which ends the job, so no status is checked.
namespace gradwire::bench {
namespace {

template <class T>
void reduce_in_place(std::span<T> values, MPI_Datatype type, MPI_Op op) {
  while (!values.empty()) {
    const std::size_t count = std::min<std::size_t>(values.size(), INT_MAX);
    MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(count), type, op, MPI_COMM_WORLD);
    values = values.subspan(count);
  }
}

}  // namespace

Job::Job() {
  int granted = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &granted);
  if (granted < MPI_THREAD_MULTIPLE) {
    MPI_Finalize();
    throw StateError(
        "this MPI library lacks MPI_THREAD_MULTIPLE, which calling it beside gradwire needs");
  }
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &size_);

  MPI_Comm host = MPI_COMM_NULL;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host);
  MPI_Comm_rank(host, &local_rank_);
  MPI_Comm_free(&host);
  hosts_ = static_cast<int>(sum(leads_host() ? 1 : 0));
  resident_bytes_at_start_ = resident_bytes();
}

Job::~Job() { MPI_Finalize(); }

void Job::barrier() const { MPI_Barrier(MPI_COMM_WORLD); }

double Job::sum(double value) const {
  reduce_in_place(std::span(&value, 1), MPI_DOUBLE, MPI_SUM);
  return value;
}

double Job::max(double value) const {
  max_each({&value, 1});
  return value;
}

void Job::max_each(std::span<double> values) const { reduce_in_place(values, MPI_DOUBLE, MPI_MAX); }

void Job::sum_each(std::span<float> values) const { reduce_in_place(values, MPI_FLOAT, MPI_SUM); }

void Job::abort(int status) const {
  if (size_ > 1) MPI_Abort(MPI_COMM_WORLD, status);
  std::_Exit(status);
}

}  // namespace gradwire::bench

#include "bench/workload/workload.hpp"

#include <mpi.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstring>

#include "bench/workload/elements.hpp"
#include "bench/workload/reference_codec.hpp"

namespace gradwire::bench {
namespace {

constexpr int kSpoiledByte = 0x6B;

std::span<std::byte> bytes_of(const TensorView& tensor) {
  return {static_cast<std::byte*>(tensor.data), tensor.bytes()};
}

TensorView allocate_vector(DType dtype, std::size_t count) {
  return allocate(dtype, {static_cast<std::int64_t>(count)});
}

MPI_Datatype mpi_type(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return MPI_FLOAT;
    case DType::kFloat64:
      return MPI_DOUBLE;
    case DType::kInt8:
      return MPI_INT8_T;
    case DType::kUInt8:
      return MPI_UINT8_T;
    case DType::kInt32:
      return MPI_INT32_T;
    case DType::kInt64:
      return MPI_INT64_T;
    case DType::kBool:
      return MPI_C_BOOL;
    default:
      return MPI_INT16_T;  // which also moves the half types
  }
}

MPI_Op mpi_op(ReduceOp op, DType dtype) {
  const bool logical = dtype == DType::kBool;
  switch (op) {
    case ReduceOp::kMin:
      return logical ? MPI_LAND : MPI_MIN;
    case ReduceOp::kMax:
      return logical ? MPI_LOR : MPI_MAX;
    case ReduceOp::kProduct:
      return logical ? MPI_LAND : MPI_PROD;
    default:
      return logical ? MPI_LOR : MPI_SUM;
  }
}

/// The most that rounding to half types, for the way back and for the output, changes a value.
double relative_rounding(const Task& task) {
  const auto rounding = [](bool fp16, bool bf16) { return fp16 ? 0x1p-11 : bf16 ? 0x1p-8 : 0; };
  const CodecKind codec = task.compression.kind;
  return rounding(codec == CodecKind::kFp16, codec == CodecKind::kBf16) +
         rounding(task.dtype == DType::kFloat16, task.dtype == DType::kBFloat16);
}

}  // namespace

Workload::Workload(const Job& job, Task task, Gpu* gpu)
    : job_(&job), task_(std::move(task)), gpu_(gpu) {
  const Collective collective = task_.collective;
  const std::size_t whole = task_.count * pieces(collective, job.size());
  input_ = allocate_vector(task_.dtype, collective == Collective::kAllgather ? task_.count : whole);
  if (task_.in_place || collective == Collective::kBroadcast) {
    output_ = input_;
  } else {
    output_ = allocate_vector(task_.dtype,
                              collective == Collective::kReduceScatter ? task_.count : whole);
  }
  key_ = {.seed = std::hash<std::string>()(task_.name),
          .dtype = task_.dtype,
          .op = task_.op,
          .ranks = job.size(),
          .count = input_.count()};
  if (task_.compression.enabled()) {
    gradient_ = task_.in_place ? allocate_vector(task_.dtype, whole) : input_;
    fill_normal(gradient_, key_.seed + job.rank());
  }
  given_input_ = gpu == nullptr ? input_ : gpu->allocate(input_.dtype, input_.count());
  given_output_ = output_.data == input_.data ? given_input_
                  : gpu == nullptr            ? output_
                                              : gpu->allocate(output_.dtype, output_.count());
  reset();
}

void Workload::reset() {
  std::memset(output_.data, kSpoiledByte, output_.bytes());
  if (!task_.compression.enabled()) {
    Pattern::input(key_, job_->rank()).fill(bytes_of(input_));
  } else if (task_.in_place) {
    copy(gradient_, input_);
  }
  if (gpu_ == nullptr) return;
  gpu_->copy(output_, given_output_);
  gpu_->copy(input_, given_input_);
}

ReduceOptions Workload::next_options() {
  if (operations_ < INT_MAX) ++operations_;
  return {.name = task_.name,
          .priority = task_.priority,
          .out = given_output_,
          .op = task_.op,
          .compression = task_.compression,
          .in_norm = task_.in_norm};
}

Handle Workload::start(Group& group) { return group.allreduce_async(given_input_, next_options()); }

Handle Workload::start(KVStore& store) {
  const ReduceOptions options = next_options();
  return store.pushpull_async(options.name, given_input_,
                              {options.priority, options.out, options.compression});
}

void Workload::run(Group& group) {
  ReduceOptions options = next_options();
  const auto plain = [&] { return OpOptions{options.name, options.priority, options.out}; };
  switch (task_.collective) {
    case Collective::kAllreduce:
      group.allreduce(given_input_, std::move(options));
      break;
    case Collective::kReduceScatter:
      group.reduce_scatter(given_input_, std::move(options));
      break;
    case Collective::kBroadcast:
      group.broadcast(given_input_, task_.root, plain());
      break;
    case Collective::kAllgather:
      group.allgather(given_input_, plain());
      break;
    case Collective::kSend: {
      std::optional<Handle> receiving;
      if (group.rank() == receiver()) receiving = group.recv_async(given_output_, task_.root);
      if (group.rank() == task_.root) group.send(given_input_, receiver());
      if (receiving) receiving->wait();
      break;
    }
    default:
      group.alltoall(given_input_, {}, plain());
  }
}

std::function<void()> Workload::plain_mpi() const {
  if (reduces(task_.collective) && is_half(task_.dtype)) return {};
  if (std::max(input_.count(), output_.count()) > INT_MAX) return {};
  const int count = static_cast<int>(task_.count);
  const int root = task_.root;
  MPI_Datatype type = mpi_type(task_.dtype);
  MPI_Op op = mpi_op(task_.op, task_.dtype);
  void* in = task_.in_place ? MPI_IN_PLACE : input_.data;
  void* out = output_.data;
  switch (task_.collective) {
    case Collective::kAllreduce:
      return [=] { MPI_Allreduce(in, out, count, type, op, MPI_COMM_WORLD); };
    case Collective::kBroadcast:
      return [=] { MPI_Bcast(out, count, type, root, MPI_COMM_WORLD); };
    case Collective::kAllgather:
      return [=] { MPI_Allgather(in, count, type, out, count, type, MPI_COMM_WORLD); };
    case Collective::kReduceScatter:
      return [=] { MPI_Reduce_scatter_block(in, out, count, type, op, MPI_COMM_WORLD); };
    case Collective::kSend: {
      const int to = job_->rank() == root ? receiver() : MPI_PROC_NULL;
      const int from = job_->rank() == receiver() ? root : MPI_PROC_NULL;
      return [=] {
        MPI_Sendrecv(in, count, type, to, 0, out, count, type, from, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
      };
    }
    default:
      return [=] { MPI_Alltoall(in, count, type, out, count, type, MPI_COMM_WORLD); };
  }
}

std::function<void()> Workload::bare_nccl() const {
  const bool is_native =
      !is_half(task_.dtype) && task_.dtype != DType::kInt16 && task_.dtype != DType::kBool;
  if (task_.collective != Collective::kAllreduce || !is_native) return {};
  return [this] { gpu_->bare_allreduce(given_input_, given_output_, task_.op); };
}

std::size_t Workload::count_wrong() const {
  if (gpu_ != nullptr) gpu_->copy(given_output_, output_);
  const std::size_t here =
      task_.compression.enabled() ? count_wrong_compressed() : count_wrong_exact();
  return static_cast<std::size_t>(job_->sum(static_cast<double>(here)));
}

std::size_t Workload::count_wrong_exact() const {
  const auto output = bytes_of(output_);
  const std::size_t my_first = task_.count * job_->rank();
  switch (task_.collective) {
    case Collective::kAllreduce:
      return Pattern::reduced(key_).count_wrong(output);
    case Collective::kBroadcast:
      return Pattern::input(key_, task_.root).count_wrong(output);
    case Collective::kSend:
      return job_->rank() == receiver() ? Pattern::input(key_, task_.root).count_wrong(output) : 0;
    case Collective::kReduceScatter:
      return Pattern::reduced(key_).count_wrong(output, my_first);
    default:
      break;
  }
  const std::size_t piece_bytes = task_.count * size_of(task_.dtype);
  const std::size_t first = task_.collective == Collective::kAlltoall ? my_first : 0;
  std::size_t wrong = 0;
  for (int rank = 0; rank < job_->size(); ++rank) {
    const auto piece = output.subspan(rank * piece_bytes, piece_bytes);
    wrong += Pattern::input(key_, rank).count_wrong(piece, first);
  }
  return wrong;
}

std::size_t Workload::count_wrong_compressed() const {
  std::vector<float> sums = values_sent(task_.compression, gradient_, operations_);
  float largest = 0;
  for (const float value : sums) largest = std::max(largest, std::abs(value));
  job_->sum_each(sums);

  // MPI adds in another order than gradwire, and float16 is coarse near zero.
  const double slack = 0x1p-22 * job_->size() * job_->max(largest) + 0x1p-24;
  const double of_sums = rounding_of_sums(task_.compression, job_->size());
  const double relative = 1.01 * relative_rounding(task_);
  const double divisor = task_.op == ReduceOp::kAverage ? job_->size() : 1;
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < sums.size(); ++i) {
    const double expected = sums[i] / divisor;
    const double error = std::abs(load_element(task_.dtype, output_.data, i) - expected);
    if (std::isnan(error) || error > slack + of_sums / divisor + relative * std::abs(expected))
      ++wrong;
  }
  return wrong;
}

std::size_t Workload::buffer_bytes() const {
  std::size_t bytes = input_.bytes();
  if (output_.data != input_.data) bytes += output_.bytes();
  if (task_.compression.enabled() && task_.in_place) bytes += gradient_.bytes();
  return bytes;
}

}  // namespace gradwire::bench

#include "bench/device/gpu.hpp"

#include <mpi.h>

#include <algorithm>

#include "collectives/device/cuda.hpp"
#include "gradwire/error.hpp"

namespace gradwire::bench {
namespace {

constexpr Duration kPatience = std::chrono::seconds(120);

template <class Done>
void spin_until(const Done& done) {
  const TimePoint deadline = std::chrono::steady_clock::now() + kPatience;
  while (!done()) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw TimeoutError("the GPU has not finished after two minutes");
    }
  }
}

}  // namespace

void declare_device(Flags& flags, bool& on_gpu) {
  flags.custom("device", "where the tensors are: cpu or cuda", "cpu",
               [&on_gpu](const std::string& text) {
                 if (text != "cpu" && text != "cuda")
                   throw InvalidArgument("it is neither cpu nor cuda");
                 on_gpu = text == "cuda";
               });
}

bool Gpu::exists() { return gpu::cuda_status().devices > 0; }

Gpu::Gpu(const Job& job) : job_(job) {
  const gpu::CudaStatus status = gpu::cuda_status();
  if (status.devices == 0) throw InvalidArgument("--device cuda needs a GPU. CUDA: " + status.cuda);
  const int index = job.local_rank() % status.devices;
  context_ = std::make_shared<gpu::Context>(gpu::open_cuda(index), index, kPatience);
}

TensorView Gpu::allocate(DType dtype, std::size_t count) const {
  return context_->allocate(dtype, {static_cast<std::int64_t>(count)},
                            context_->stream(gpu::Queue::kIn));
}

void Gpu::copy(const TensorView& from, const TensorView& to) const {
  context_->copy(gpu::Queue::kIn, from.data, to.data, from.bytes());
  finish(gpu::Queue::kIn);
}

void Gpu::finish(gpu::Queue queue) const {
  const gpu::Event event = context_->mark(queue);
  spin_until([&] { return context_->has_happened(event); });
}

bool Gpu::introduce_to(Runtime& runtime) const {
  runtime.broadcast(allocate(DType::kUInt8, 1), 0);
  const Info info = runtime.info();
  return std::ranges::count(info.backends,
                            std::pair<std::string, std::string>("gpu route", "NCCL")) > 0;
}

void Gpu::bare_allreduce(const TensorView& input, const TensorView& output, ReduceOp op) {
  if (!bare_) {
    gpu::NcclId id = job_.rank() == 0 ? context_->backend().new_nccl_id() : gpu::NcclId{};
    MPI_Bcast(id.data(), static_cast<int>(id.size()), MPI_CHAR, 0, MPI_COMM_WORLD);
    bare_ = context_->backend().start_nccl({id, job_.rank(), job_.size(), /*blocking=*/true});
  }
  const gpu::NcclCall call{gpu::NcclCall::kAllreduce,
                           static_cast<const std::byte*>(input.data),
                           static_cast<std::byte*>(output.data),
                           input.count(),
                           input.dtype,
                           op};
  bare_->issue({&call, 1});
  finish(gpu::Queue::kWire);
}

}  // namespace gradwire::bench

// The team of compression/cuda/grid.hpp as a CUDA thread block, and the one __global__ function.
#include <cub/block/block_scan.cuh>

#include "collectives/device/kernels.hpp"
#include "collectives/device/launch.hpp"

namespace gradwire::gpu {
namespace {

struct ThreadBlock {
  template <class T>
  struct Own {
    T value;
    __device__ T& operator[](unsigned /*thread*/) { return value; }
  };

  template <class Function>
  __device__ __forceinline__ void each(Function function) {
    function(threadIdx.x);
    __syncthreads();
  }

  template <class T>
  __device__ T exclusive_sum(Own<T>& own) {
    using Scan = cub::BlockScan<T, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage storage;
    T total;
    Scan(storage).ExclusiveSum(own.value, own.value, total);
    __syncthreads();
    return total;
  }

  template <unsigned kWords>
  __device__ std::uint32_t* words() {
    __shared__ alignas(16) std::uint32_t shared[kWords];
    return shared;
  }

  __device__ static std::uint32_t add(std::uint32_t* place, std::uint32_t amount) {
    return atomicAdd(place, amount);
  }
  __device__ static std::uint64_t add(std::uint64_t* place, std::uint64_t amount) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(place), amount);
  }
};

// Naming the blocks that should share a multiprocessor keeps ptxas from spilling registers to make
// room for more. CountDigits needs more registers than four leave, and mostly reads a short list.
template <class AnyKernels>
constexpr int kBlocksAtOnce = std::is_same_v<AnyKernels, Batch<CountDigits>> ? 3 : 4;

// As a grid constant, the batch can be indexed without a copy for every thread.
template <class AnyKernels>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce<AnyKernels>)
    run(const __grid_constant__ AnyKernels batch) {
  ThreadBlock team;
  batch(blockIdx.x, team);
}

template <class... Batches>
cudaError_t load_all(const std::variant<Batches...>* /*types*/) {
  for (const void* function : {reinterpret_cast<const void*>(&run<Batches>)...}) {
    cudaFuncAttributes attributes;
    if (const cudaError_t error = cudaFuncGetAttributes(&attributes, function)) return error;
  }
  return cudaSuccess;
}

template <class Kernel>
cudaError_t launch_batch(cudaStream_t stream, const Batch<Kernel>& batch) {
  void* arguments = const_cast<Batch<Kernel>*>(&batch);
  return cudaLaunchKernel(reinterpret_cast<const void*>(&run<Batch<Kernel>>), batch.tiles(),
                          kThreads, &arguments, 0, stream);
}

}  // namespace

cudaError_t load_kernels() { return load_all(static_cast<decltype(Launch::batch)*>(nullptr)); }

cudaError_t launch_on(cudaStream_t stream, const Launch& launch) {
  return std::visit([stream](const auto& batch) { return launch_batch(stream, batch); },
                    launch.batch);
}

}  // namespace gradwire::gpu

// The real backend, on a stand-in for CUDA's runtime library that has two GPUs. As in CUDA, a call
// works on the thread's current GPU, and on the first if there is none.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include <source_location>
#include <thread>

#include "collectives/device/cuda.hpp"
#include "collectives/device/launch.hpp"

namespace {

struct Call {
  std::string function;
  int gpu;
  cudaStreamCaptureMode capture_mode;
};

std::array<int, 2> contexts = {0, 1};
thread_local int* current = nullptr;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
std::vector<Call> calls;

cudaError_t note(std::source_location caller = std::source_location::current()) {
  calls.push_back({caller.function_name(), current == nullptr ? 0 : *current, capture_mode});
  return cudaSuccess;
}

/// For a call that gives a new handle.
template <class Handle>
cudaError_t make(Handle* handle, std::source_location caller = std::source_location::current()) {
  *handle = reinterpret_cast<Handle>(&calls);
  return note(caller);
}

CUresult get_context(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(current);
  return CUDA_SUCCESS;
}

CUresult set_context(CUcontext context) {
  current = reinterpret_cast<int*>(context);
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-named-parameter,readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetDeviceCount(int* count) { return *count = 2, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaSetDevice(int index) { return current = &contexts.at(index), cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "no error"; }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  *function = std::string_view(name) == "cuCtxGetCurrent" ? reinterpret_cast<void*>(&get_context)
                                                          : reinterpret_cast<void*>(&set_context);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp*, int) { return note(); }
cudaError_t cudaDeviceGetStreamPriorityRange(int*, int*) { return note(); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* made, unsigned, int) { return make(made); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return note(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return note(); }
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus*) { return note(); }
cudaError_t cudaMalloc(void** made, size_t) { return make(made); }
cudaError_t cudaMallocHost(void** made, size_t) { return make(made); }
cudaError_t cudaFree(void*) { return note(); }
cudaError_t cudaFreeHost(void*) { return note(); }
cudaError_t cudaMemcpyAsync(void*, const void*, size_t, cudaMemcpyKind, cudaStream_t) {
  return note();
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* made, unsigned) { return make(made); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return note(); }
cudaError_t cudaEventQuery(cudaEvent_t) { return note(); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return note(); }

namespace gradwire::gpu {

cudaError_t load_kernels() { return note(); }
cudaError_t launch_on(cudaStream_t, const Launch&) { return note(); }
// NOLINTEND(readability-named-parameter,readability-inconsistent-declaration-parameter-name)

namespace {

using testing::Contains;
using testing::Field;
using testing::HasSubstr;

void use_and_destroy(std::unique_ptr<Backend> backend) {
  Stream stream = backend->stream(Queue::kIn);
  std::byte* const device = backend->allocate(Space::kDevice, 8);
  std::byte* const pinned = backend->allocate(Space::kPinned, 8);
  RawEvent event = backend->create_event();
  backend->copy(stream, pinned, device, 8);
  backend->record(event, stream);
  backend->wait(stream, event);
  EXPECT_TRUE(backend->has_happened(event));
  EXPECT_FALSE(backend->is_capturing(stream));
  EXPECT_NE(backend->identity(), "");
  backend->destroy_event(event);
  backend->free(Space::kDevice, device);
  backend->free(Space::kPinned, pinned);
}

TEST(CudaBackend, AnyThreadWorksOnTheRanksOwnGpuAndKeepsItsOwn) {
  for (int* const threads_own : {static_cast<int*>(nullptr), contexts.data()}) {
    calls.clear();
    std::thread([threads_own, backend = open_cuda(1)]() mutable {
      current = threads_own;
      use_and_destroy(std::move(backend));
      EXPECT_EQ(current, threads_own);
      EXPECT_EQ(capture_mode, cudaStreamCaptureModeGlobal);
    }).join();
    EXPECT_THAT(calls, Contains(Field(&Call::function, HasSubstr("cudaStreamDestroy"))).Times(3));
    for (const Call& call : calls) {
      EXPECT_EQ(call.gpu, 1) << call.function;
      EXPECT_EQ(call.capture_mode, cudaStreamCaptureModeRelaxed) << call.function;
    }
  }
}

}  // namespace
}  // namespace gradwire::gpu

// CUDA behind the seam. The runtime library is linked statically and finds the driver by itself, so
// this loads on a machine that has none.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nvtx3/nvToolsExt.h>

#include <cstdlib>

#include "collectives/device/cuda.hpp"
#include "collectives/device/launch.hpp"
#include "collectives/nccl/library.hpp"
#include "gradwire/error.hpp"

namespace gradwire::gpu {
namespace {

void check(cudaError_t error, std::string_view doing) {
  if (error == cudaSuccess) return;
  std::ignore = cudaGetLastError();
  throw TransportError(fmt::format("CUDA failed to {}: {}", doing, cudaGetErrorString(error)));
}

/// Whether `error` is the `expected` one, which is then forgotten.
bool is_error(cudaError_t error, cudaError_t expected) {
  if (error == expected) std::ignore = cudaGetLastError();
  return error == expected;
}

template <class Function>
Function* driver_function(const char* name) {
  constexpr unsigned kCudaVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kCudaVersion, cudaEnableDefault),
        "find the driver");
  if (function == nullptr) throw TransportError(fmt::format("the CUDA driver has no {}", name));
  return reinterpret_cast<Function*>(function);
}

/// Makes a GPU current for a scope. It restores the thread's context, and not its device number:
/// setting device 0 on a thread that had none would take memory on that GPU, in every rank.
/// Within the scope this thread's calls do not spoil a CUDA graph that another stream is capturing.
class Current {
 public:
  explicit Current(int index) {
    static auto* const kGet = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
    static auto* const kSet = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
    restore_ = kSet;
    kGet(&previous_);
    check(cudaSetDevice(index), "select the GPU");
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
  }
  ~Current() {
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
    restore_(previous_);
  }
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;

 private:
  CUcontext previous_ = nullptr;
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
  decltype(&cuCtxSetCurrent) restore_;
};

/// For letting go of something. With no GPU current, CUDA would make a context on the first.
template <class Release>
void release_on(int index, const Release& release) noexcept {
  try {
    const Current current(index);
    std::ignore = release();
  } catch (const std::exception&) {
    return;  // CUDA has shut down, and taken everything with it
  }
}

struct DestroyStream {
  int index;
  void operator()(cudaStream_t stream) const {
    release_on(index, [stream] { return cudaStreamDestroy(stream); });
  }
};

cudaStream_t as_stream(Stream stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t as_event(RawEvent event) { return static_cast<cudaEvent_t>(event); }

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int index) : index_(index) {
    const Current current(index_);
    check(load_kernels(), "load gradwire's kernels (see CMAKE_CUDA_ARCHITECTURES)");
    int lowest = 0;
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "ask for stream priorities");
    for (auto& owned : streams_) {
      cudaStream_t stream = nullptr;
      check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "make a stream");
      owned = {stream, DestroyStream{index_}};
    }
  }

  [[nodiscard]] std::string identity() const override {
    const Current current(index_);
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index_), "describe the GPU");
    const auto* const uuid = reinterpret_cast<const unsigned char*>(properties.uuid.bytes);
    // NCCL takes ranks with different NCCL_HOSTIDs to be on different machines.
    const char* const host = std::getenv("NCCL_HOSTID");  // NOLINT(concurrency-mt-unsafe)
    return fmt::format("{:02x}{}", fmt::join(uuid, uuid + sizeof properties.uuid.bytes, ""),
                       host == nullptr ? "" : host);
  }

  std::byte* allocate(Space space, std::size_t bytes) override {
    const Current current(index_);
    void* memory = nullptr;
    const cudaError_t error =
        space == Space::kDevice ? cudaMalloc(&memory, bytes) : cudaMallocHost(&memory, bytes);
    if (is_error(error, cudaErrorMemoryAllocation)) return nullptr;
    check(error, "allocate memory");
    return static_cast<std::byte*>(memory);
  }

  void free(Space space, std::byte* memory) noexcept override {
    release_on(index_, [&] { return (space == Space::kDevice ? cudaFree : cudaFreeHost)(memory); });
  }

  RawEvent create_event() override {
    const Current current(index_);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "make an event");
    return event;
  }

  void destroy_event(RawEvent event) noexcept override {
    release_on(index_, [event] { return cudaEventDestroy(as_event(event)); });
  }

  void record(RawEvent event, Stream stream) override {
    const Current current(index_);
    check(cudaEventRecord(as_event(event), as_stream(stream)), "record an event on a stream");
  }

  bool has_happened(RawEvent event) override {
    const Current current(index_);
    const cudaError_t state = cudaEventQuery(as_event(event));
    if (state != cudaErrorNotReady) check(state, "run a stream's work");
    return state == cudaSuccess;
  }

  void wait(Stream stream, RawEvent event) override {
    const Current current(index_);
    check(cudaStreamWaitEvent(as_stream(stream), as_event(event)), "make a stream wait");
  }

  [[nodiscard]] Stream stream(Queue queue) const override {
    return streams_[static_cast<std::size_t>(queue)].get();
  }

  bool is_capturing(Stream stream) override {
    const Current current(index_);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    const cudaError_t error = cudaStreamIsCapturing(as_stream(stream), &status);
    // The default stream is out of bounds while any stream that it would wait for is captured.
    if (is_error(error, cudaErrorStreamCaptureImplicit)) return true;
    check(error, "ask after a stream");
    return status != cudaStreamCaptureStatusNone;
  }

  void copy(Stream stream, const std::byte* from, std::byte* to, std::size_t bytes) override {
    const Current current(index_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_stream(stream)), "copy");
  }

  void launch(Stream stream, const Launch& launch) override {
    const Current current(index_);
    check(launch_on(as_stream(stream), launch), "launch a kernel");
  }

  std::string nccl_problem() override { return load_nccl().problem; }

  NcclId new_nccl_id() override {
    const Current current(index_);
    return load_nccl().library->new_id();
  }

  std::unique_ptr<NcclCommunicator> start_nccl(const NcclMember& member) override {
    return load_nccl().library->start(member, stream(Queue::kWire),
                                      [index = index_](const std::function<void()>& action) {
                                        const Current current(index);
                                        action();
                                      });
  }

 private:
  int index_;
  std::array<std::unique_ptr<CUstream_st, DestroyStream>, kQueues.size()> streams_;
};

/// The number of GPUs. If that is zero, `why` says why.
int count_devices(std::string& why) {
  int devices = 0;
  const cudaError_t error = cudaGetDeviceCount(&devices);
  int driver = 0;
  cudaDriverGetVersion(&driver);
  why = driver == 0 ? "no NVIDIA driver is installed" : cudaGetErrorString(error);
  return error == cudaSuccess ? devices : 0;
}

}  // namespace

bool cuda_built() { return true; }

CudaStatus cuda_status() {
  std::string why;
  CudaStatus status{.devices = count_devices(why), .cuda = {}, .nccl = "not built"};
  status.cuda =
      fmt::format("built with {}.{}; ", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  status.cuda += status.devices == 0 ? "no GPU: " + why : fmt::format("{} GPUs", status.devices);
  if (const int version = nccl_built(); version != 0) {
    status.nccl = fmt::format("built with {}.{}; loaded with the first GPU tensor", version / 10000,
                              version / 100 % 100);
  }
  return status;
}

std::unique_ptr<Backend> open_cuda(int index) {
  std::string why;
  const int devices = count_devices(why);
  if (index < 0 || index >= devices) {
    throw InvalidArgument(fmt::format("the tensor is on GPU {}, but CUDA finds {}", index,
                                      devices == 0 ? "none: " + why : std::to_string(devices)));
  }
  return std::make_unique<CudaBackend>(index);
}

int gpu_of_managed(const void* memory) {
  // The driver's form, since the runtime's would make a context on the thread's current GPU.
  static auto* const kAsk =
      driver_function<decltype(cuPointerGetAttribute)>("cuPointerGetAttribute");
  int index = 0;
  const auto address = reinterpret_cast<CUdeviceptr>(memory);
  if (kAsk(&index, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address) != CUDA_SUCCESS) {
    throw InvalidArgument("the tensor claims to be in managed memory, but CUDA does not know it");
  }
  return index;
}

bool profiler_attached() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): it is how a profiler tells NVTX where it is
  static const bool kAttached = std::getenv("NVTX_INJECTION64_PATH") != nullptr;
  return kAttached;
}

std::uint64_t begin_range(const std::string& text) { return nvtxRangeStartA(text.c_str()); }
void end_range(std::uint64_t range) { nvtxRangeEnd(range); }

}  // namespace gradwire::gpu

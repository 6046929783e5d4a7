// NCCL behind the seam. Its communicators are non-blocking, so that no call outlasts a deadline.
#include "collectives/nccl/library.hpp"

#include <nccl.h>

#include <atomic>
#include <bit>
#include <future>
#include <mutex>
#include <thread>
#include <tuple>
#include <utility>

#include "gradwire/error.hpp"

namespace gradwire::gpu {
namespace {

using namespace std::chrono_literals;

void check(ncclResult_t result, const char* call) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  throw TransportError(std::string("NCCL failed in ") + call + ": " + ncclGetErrorString(result) +
                       " (" + ncclGetLastError(nullptr) + "). NCCL_DEBUG=WARN shows more");
}

ncclDataType_t type_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return ncclFloat32;
    case DType::kFloat64:
      return ncclFloat64;
    case DType::kInt8:
      return ncclInt8;
    case DType::kUInt8:
      return ncclUint8;
    case DType::kInt32:
      return ncclInt32;
    case DType::kInt64:
      return ncclInt64;
    default:
      throw std::logic_error("a type that is widened before NCCL sees it has reached NCCL");
  }
}

ncclRedOp_t op_of(ReduceOp op) {
  switch (op) {
    case ReduceOp::kAverage:
      return ncclAvg;
    case ReduceOp::kMin:
      return ncclMin;
    case ReduceOp::kMax:
      return ncclMax;
    case ReduceOp::kProduct:
      return ncclProd;
    default:
      return ncclSum;
  }
}

ncclResult_t make(const NcclCall& call, ncclComm_t comm, cudaStream_t stream) {
  const auto& [kind, from, to, count, dtype, op, peer] = call;
  switch (kind) {
    case NcclCall::kBroadcast:
      return ncclBroadcast(from, to, count, type_of(dtype), peer, comm, stream);
    case NcclCall::kAllgather:
      return ncclAllGather(from, to, count, type_of(dtype), comm, stream);
    case NcclCall::kReduceScatter:
      return ncclReduceScatter(from, to, count, type_of(dtype), op_of(op), comm, stream);
    case NcclCall::kSend:
      return ncclSend(from, count, type_of(dtype), peer, comm, stream);
    case NcclCall::kReceive:
      return ncclRecv(to, count, type_of(dtype), peer, comm, stream);
    default:
      return ncclAllReduce(from, to, count, type_of(dtype), op_of(op), comm, stream);
  }
}

void flush_and_destroy(ncclComm_t comm) {
  const auto deadline = std::chrono::steady_clock::now() + 5s;
  ncclResult_t state = ncclCommFinalize(comm);
  while (state == ncclInProgress && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
    if (ncclCommGetAsyncError(comm, &state) != ncclSuccess) state = ncclInternalError;
  }
  if (state == ncclSuccess) {
    ncclCommDestroy(comm);
  } else {
    ncclCommAbort(comm);
  }
}

class Communicator final : public NcclCommunicator {
 public:
  Communicator(const NcclMember& member, Stream stream, NcclLibrary::OnDevice on_device)
      : stream_(static_cast<cudaStream_t>(stream)), on_device_(std::move(on_device)) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = member.blocking ? 1 : 0;
    on_device_([&] {
      ncclComm_t comm = nullptr;
      check(ncclCommInitRankConfig(&comm, member.size, std::bit_cast<ncclUniqueId>(member.id),
                                   member.rank, &config),
            "ncclCommInitRankConfig");
      comm_ = comm;
    });
  }

  ~Communicator() override {
    abort();
    std::ignore = ends_within(10s);
  }
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  void issue(std::span<const NcclCall> calls) override {
    issuing_ = true;
    on_device_([&] {
      check(ncclGroupStart(), "ncclGroupStart");
      ncclResult_t result = ncclSuccess;
      for (const NcclCall& call : calls) {
        if (result == ncclSuccess || result == ncclInProgress) result = make(call, comm_, stream_);
      }
      const ncclResult_t ended = ncclGroupEnd();
      check(result, "a collective");
      check(ended, "ncclGroupEnd");
    });
  }

  bool ready() override {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(comm_, &state), "ncclCommGetAsyncError");
    check(state, "the background");
    if (state == ncclSuccess && std::exchange(issuing_, false)) {
      // Some versions keep an unfinished group in the issuing thread's storage until the next call
      // on its communicator, and crash if that thread turns to another communicator first.
      int ranks = 0;
      check(ncclCommCount(comm_, &ranks), "ncclCommCount");
    }
    return state == ncclSuccess;
  }

  void close() override { end_with(flush_and_destroy); }

  void abort() noexcept override {
    end_with([](ncclComm_t comm) { ncclCommAbort(comm); });
  }

  [[nodiscard]] bool ends_within(Duration limit) const override {
    const std::lock_guard lock(ending_);
    return ended_.valid() && ended_.wait_for(limit) == std::future_status::ready;
  }

 private:
  // Either way of ending may wait for peers, or for another communicator's kernels, and so gets a
  // thread that can be left behind.
  void end_with(void (*end)(ncclComm_t)) noexcept try {
    ncclComm_t comm = comm_.exchange(nullptr);
    if (comm == nullptr) return;
    std::packaged_task<void()> task(
        [end, comm, on_device = on_device_] { on_device([&] { end(comm); }); });
    const std::lock_guard lock(ending_);
    ended_ = task.get_future();
    std::thread(std::move(task)).detach();
  } catch (const std::exception&) {
    return;  // with no thread to be had, the communicator lasts until the process ends
  }

  cudaStream_t stream_;
  NcclLibrary::OnDevice on_device_;
  std::atomic<ncclComm_t> comm_ = nullptr;
  bool issuing_ = false;
  mutable std::mutex ending_;
  std::future<void> ended_;
};

class Library final : public NcclLibrary {
 public:
  [[nodiscard]] NcclId new_id() const override {
    ncclUniqueId id;
    check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    return std::bit_cast<NcclId>(id);
  }

  [[nodiscard]] std::unique_ptr<NcclCommunicator> start(const NcclMember& member, Stream stream,
                                                        OnDevice on_device) const override {
    return std::make_unique<Communicator>(member, stream, std::move(on_device));
  }
};

}  // namespace
}  // namespace gradwire::gpu

const gradwire::gpu::NcclLibrary* gradwire_nccl_library() {
  static const gradwire::gpu::Library kLibrary;
  return &kLibrary;
}

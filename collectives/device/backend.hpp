// The seam in front of CUDA and NCCL. Production puts the libraries behind it, and the tests a
// double whose streams run late. No call waits for the device, unless it says so. A failure throws
// TransportError.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "common/time.hpp"
#include "gradwire/dtype.hpp"

namespace gradwire::gpu {

struct Launch;

/// A cudaStream_t and a cudaEvent_t.
using Stream = void*;
using RawEvent = void*;

/// gradwire's own streams. Work on the way in never waits for another rank.
enum class Queue : std::uint8_t { kIn, kWire, kOut };
inline constexpr std::array<Queue, 3> kQueues = {Queue::kIn, Queue::kWire, Queue::kOut};

/// Kernels can reach both; the host only pinned memory.
enum class Space : std::uint8_t { kDevice, kPinned };

struct NcclCall {
  enum Kind : std::uint8_t { kAllreduce, kBroadcast, kAllgather, kReduceScatter, kSend, kReceive };

  Kind kind = kAllreduce;
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  /// For an allgather and a reduce-scatter, one rank's share.
  std::size_t count = 0;
  DType dtype = DType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
  /// The root, or the other end.
  int peer = 0;
};

using NcclId = std::array<char, 128>;

struct NcclMember {
  NcclId id{};
  int rank = 0;
  int size = 1;
  /// NCCL's default, whose calls have no deadline. Only the benchmark's bare peer asks for it.
  bool blocking = false;
};

class NcclCommunicator {
 public:
  /// Waits a bounded time for close to end.
  virtual ~NcclCommunicator() = default;

  /// Queues `calls` as one group on the wire's stream. Needs ready().
  virtual void issue(std::span<const NcclCall> calls) = 0;
  /// Whether the start-up has ended, and the last calls have reached the stream. Throws any error
  /// that has come up in the background.
  virtual bool ready() = 0;
  /// Begins to free it, after all its calls have ended.
  virtual void close() = 0;
  /// Begins to end its calls, which may never end otherwise. Any thread may, at any time.
  virtual void abort() noexcept = 0;
  /// Waits for close or abort. Until one has ended, a call may yet reach the stream.
  [[nodiscard]] virtual bool ends_within(Duration limit) const = 0;
};

/// One GPU. Any thread may call it, and keeps its own current device.
class Backend {
 public:
  virtual ~Backend() = default;

  /// The same for two ranks exactly if NCCL would see them on one GPU.
  [[nodiscard]] virtual std::string identity() const = 0;

  /// Aligned to 256 bytes; null if there is no room. Freeing may wait for the whole device.
  virtual std::byte* allocate(Space space, std::size_t bytes) = 0;
  virtual void free(Space space, std::byte* memory) noexcept = 0;

  virtual RawEvent create_event() = 0;
  virtual void destroy_event(RawEvent event) noexcept = 0;
  virtual void record(RawEvent event, Stream stream) = 0;
  virtual bool has_happened(RawEvent event) = 0;
  /// Holds up what `stream` gets from now on, until the event's latest recording has happened.
  virtual void wait(Stream stream, RawEvent event) = 0;

  [[nodiscard]] virtual Stream stream(Queue queue) const = 0;
  /// Whether a CUDA graph is taking down the stream's work, which then does not run.
  virtual bool is_capturing(Stream stream) = 0;
  /// Between any two of device and pinned memory.
  virtual void copy(Stream stream, const std::byte* from, std::byte* to, std::size_t bytes) = 0;
  virtual void launch(Stream stream, const Launch& launch) = 0;

  /// Why NCCL cannot be used, such as "was built without NCCL". Empty if it can.
  virtual std::string nccl_problem() = 0;
  virtual NcclId new_nccl_id() = 0;
  virtual std::unique_ptr<NcclCommunicator> start_nccl(const NcclMember& member) = 0;
};

}  // namespace gradwire::gpu

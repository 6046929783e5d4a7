// A rank's GPU, with pools of memory and events: the steady state allocates neither. Freeing waits
// for the whole device, so spare memory is freed only when there is no other. Any thread may use
// it.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "collectives/device/guarded_backend.hpp"
#include "collectives/device/sequencer.hpp"
#include "common/memory.hpp"
#include "gradwire/tensor.hpp"

namespace gradwire::gpu {

/// Both return to their pool with their last reference. Hold a buffer until its work has happened.
using Buffer = std::shared_ptr<std::byte>;
using Event = std::shared_ptr<void>;

/// Whether something else in this process, such as PyTorch, has NCCL communicators. NCCL needs all
/// of a GPU's to launch in one order on every rank, and gradwire can order only its own.
std::atomic<bool>& has_foreign_nccl();

class Context : public std::enable_shared_from_this<Context> {
 public:
  /// `patience` bounds the blocking calls; zero means never.
  Context(std::unique_ptr<Backend> backend, int index, Duration patience);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  [[nodiscard]] GuardedBackend& backend() const { return *backend_; }
  [[nodiscard]] Device device() const { return {DeviceKind::kCuda, index_}; }
  [[nodiscard]] Stream stream(Queue queue) const { return backend_->stream(queue); }
  /// For the coordinator alone.
  [[nodiscard]] Sequencer& sequencer() { return sequencer_; }

  /// With a `user` stream, the memory is not reused before that stream's work up to its release.
  Buffer take(Space space, std::size_t bytes, std::optional<Stream> user = std::nullopt);
  /// Adds a user to a tensor that was allocated here. It leaves any other tensor alone.
  static void note_use(const TensorView& tensor, Stream user);
  /// A dense, uninitialised tensor on the device, for use on `user`.
  TensorView allocate(DType dtype, Shape shape, Stream user);
  TensorView allocate_pinned(DType dtype, Shape shape);

  /// An event behind all that the stream has got so far.
  Event mark(Stream stream);
  Event mark(Queue queue) { return mark(stream(queue)); }
  /// The event after which a caller's tensor may be touched. Throws as require_running_stream.
  Event mark(const TensorView& tensor);
  [[nodiscard]] bool has_happened(const Event& event) const;
  /// Holds up `later` until what `earlier` has got so far has run.
  void order(Queue earlier, Queue later);
  /// For Completion::hold_up: makes a caller's stream wait for the event.
  [[nodiscard]] std::function<void(Stream)> hold_up_until(Event event);
  /// Throws StateError if something else has started NCCL since gradwire did.
  void require_sole_nccl() const;
  /// Throws InvalidArgument if a CUDA graph is capturing the caller's stream.
  void require_running_stream(Stream stream) const;

  void copy(Queue queue, const void* from, void* to, std::size_t bytes);
  /// Between two tensors of one type and shape, on the device or pinned. One of them is dense.
  void copy(Queue queue, const TensorView& from, const TensorView& to);

  // These block, on no other rank, and throw TimeoutError when the patience runs out.
  void wait(const Event& event) const;
  /// A dense copy in pinned memory of a caller's tensor.
  TensorView download(const TensorView& tensor);
  /// `from` is a dense tensor anywhere on the host.
  TensorView upload(const TensorView& from, Stream user);

  /// Aborts every communicator, and returns whether the streams then ran dry within `limit`.
  bool abort(Duration limit);

 private:
  struct Spare {
    std::byte* memory;
    /// Streams that may still use it, and have no event in `released` yet.
    std::vector<Stream> users;
    /// What must have happened before the memory is reused.
    std::vector<RawEvent> released{};
  };
  using Size = std::pair<Space, std::size_t>;
  struct Loan;

  // With the lock held.
  void mark_users(Spare& spare);
  bool is_unused(Spare& spare);
  RawEvent take_event();

  Event lend(RawEvent event);
  std::byte* reuse(Size size);
  std::byte* allocate_anew(Size size);
  void give_back(const Loan& loan, std::byte* memory) noexcept;
  [[nodiscard]] bool happens_within(const Event& event, Duration limit) const;

  std::unique_ptr<GuardedBackend> backend_;
  int index_;
  Duration patience_;
  Sequencer sequencer_;

  std::mutex mutex_;  // guards the rest
  std::map<Size, std::vector<Spare>> spare_memory_;
  std::vector<RawEvent> spare_events_;
};

/// What an operation waits for before it may touch the caller's tensors.
class Readiness {
 public:
  /// Call it on the submitting thread. Tensors that are null or on the host add nothing.
  Readiness(std::shared_ptr<Context> context, const TensorView* input, const TensorView* output);

  [[nodiscard]] bool has_come();
  /// Leaves the waiting to `queue`, whose later work may then touch the tensors.
  void hold_up(Queue queue);
  /// Operations with equal sources become ready in the order submitted.
  [[nodiscard]] const void* source() const { return source_; }

 private:
  std::shared_ptr<Context> context_;
  const void* source_ = nullptr;
  std::vector<Event> awaited_;
};

}  // namespace gradwire::gpu

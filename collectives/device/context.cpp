#include "collectives/device/context.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <thread>
#include <utility>

#include "collectives/device/launcher.hpp"
#include "gradwire/error.hpp"

namespace gradwire::gpu {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Eight sizes to each doubling: few enough to be reused, and a residual wastes an eighth at most.
std::size_t pooled_bytes(std::size_t bytes) {
  constexpr std::size_t kSmallest = 512;
  return round_up(std::max(bytes, kSmallest), std::max(kSmallest, std::bit_floor(bytes) / 8));
}

TensorView tensor_in(Buffer memory, DType dtype, Shape shape) {
  void* const data = memory.get();
  return {.data = data, .dtype = dtype, .shape = std::move(shape), .owner = std::move(memory)};
}

}  // namespace

std::atomic<bool>& has_foreign_nccl() {
  static std::atomic<bool> flag = false;
  return flag;
}

/// A buffer's deleter.
struct Context::Loan {
  std::shared_ptr<Context> context;
  Size size;
  std::vector<Stream> users{};

  void operator()(std::byte* memory) const { context->give_back(*this, memory); }
};

Context::Context(std::unique_ptr<Backend> backend, int index, Duration patience)
    : backend_(std::make_unique<GuardedBackend>(std::move(backend), patience)),
      index_(index),
      patience_(patience) {}

Context::~Context() {
  for (const auto& [size, spares] : spare_memory_) {
    for (const Spare& spare : spares) {
      backend_->free(size.first, spare.memory);
      for (RawEvent event : spare.released) backend_->destroy_event(event);
    }
  }
  for (RawEvent event : spare_events_) backend_->destroy_event(event);
}

// An event that a graph has captured can never be asked after, so such a stream is marked later.
void Context::mark_users(Spare& spare) {
  std::erase_if(spare.users, [&](Stream user) {
    if (backend_->is_capturing(user)) return false;
    backend_->record(spare.released.emplace_back(take_event()), user);
    if (!backend_->is_capturing(user)) return true;
    spare_events_.push_back(spare.released.back());  // another thread began to capture just then
    spare.released.pop_back();
    return false;
  });
}

bool Context::is_unused(Spare& spare) {
  mark_users(spare);
  while (!spare.released.empty() && backend_->has_happened(spare.released.back())) {
    spare_events_.push_back(spare.released.back());
    spare.released.pop_back();
  }
  return spare.users.empty() && spare.released.empty();
}

std::byte* Context::reuse(Size size) {
  const std::lock_guard lock(mutex_);
  std::vector<Spare>& spares = spare_memory_[size];
  for (auto spare = spares.begin(); spare != spares.end(); ++spare) {
    if (!is_unused(*spare)) continue;
    std::byte* const memory = spare->memory;
    spares.erase(spare);
    return memory;
  }
  return nullptr;
}

std::byte* Context::allocate_anew(Size size) {
  const auto [space, bytes] = size;
  if (std::byte* const memory = backend_->allocate(space, bytes)) return memory;
  std::vector<Spare> spares;
  {
    const std::lock_guard lock(mutex_);
    for (auto& [kind, of_kind] : spare_memory_) {
      if (kind.first == space) std::ranges::move(std::exchange(of_kind, {}), back_inserter(spares));
    }
  }
  for (const Spare& spare : spares) {
    for (RawEvent released : spare.released) wait(lend(released));
    backend_->free(space, spare.memory);
  }
  if (std::byte* const memory = backend_->allocate(space, bytes)) return memory;
  throw TransportError(fmt::format(
      "CUDA failed to allocate {} bytes of {} memory for GPU {}: out of memory. Leave room for "
      "residuals, results and a few slices, also beside what PyTorch has cached",
      bytes, space == Space::kDevice ? "device" : "pinned", index_));
}

void Context::give_back(const Loan& loan, std::byte* memory) noexcept {
  try {
    Spare spare{memory, loan.users};
    const std::lock_guard lock(mutex_);
    mark_users(spare);
    spare_memory_[loan.size].push_back(std::move(spare));
  } catch (const std::exception&) {
    return;  // CUDA has failed or shut down. The memory is never reused, which is safe.
  }
}

Buffer Context::take(Space space, std::size_t bytes, std::optional<Stream> user) {
  const Size size{space, pooled_bytes(bytes)};
  std::byte* memory = reuse(size);
  if (memory == nullptr) memory = allocate_anew(size);
  Loan loan{shared_from_this(), size};
  if (user) loan.users.push_back(*user);
  return {memory, std::move(loan)};
}

void Context::note_use(const TensorView& tensor, Stream user) {
  Loan* const loan = std::get_deleter<Loan>(tensor.owner);
  if (loan == nullptr) return;
  const std::lock_guard lock(loan->context->mutex_);
  if (std::ranges::count(loan->users, user) == 0) loan->users.push_back(user);
}

TensorView Context::allocate(DType dtype, Shape shape, Stream user) {
  Buffer memory = take(Space::kDevice, element_count(shape) * size_of(dtype), user);
  TensorView tensor = tensor_in(std::move(memory), dtype, std::move(shape));
  tensor.device = device();
  tensor.stream = user;
  return tensor;
}

TensorView Context::allocate_pinned(DType dtype, Shape shape) {
  Buffer memory = take(Space::kPinned, element_count(shape) * size_of(dtype));
  return tensor_in(std::move(memory), dtype, std::move(shape));
}

RawEvent Context::take_event() {
  if (spare_events_.empty()) return backend_->create_event();
  RawEvent event = spare_events_.back();
  spare_events_.pop_back();
  return event;
}

Event Context::lend(RawEvent event) {
  return {event, [self = shared_from_this()](RawEvent released) {
            const std::lock_guard lock(self->mutex_);
            self->spare_events_.push_back(released);
          }};
}

Event Context::mark(Stream stream) {
  std::unique_lock lock(mutex_);
  RawEvent taken = take_event();
  lock.unlock();
  Event event = lend(taken);
  backend_->record(taken, stream);
  return event;
}

Event Context::mark(const TensorView& tensor) {
  if (tensor.event != nullptr) return {Event(), tensor.event};
  require_running_stream(tensor.stream);
  return mark(tensor.stream);
}

void Context::require_running_stream(Stream stream) const {
  if (!backend_->is_capturing(stream)) return;
  throw InvalidArgument(
      "a CUDA graph is capturing this stream, and cannot replay what the ranks must negotiate: "
      "communicate outside the capture");
}

bool Context::has_happened(const Event& event) const { return backend_->has_happened(event.get()); }

void Context::order(Queue earlier, Queue later) {
  backend_->wait(stream(later), mark(earlier).get());
}

std::function<void(Stream)> Context::hold_up_until(Event event) {
  return [self = shared_from_this(), event = std::move(event)](Stream stream) {
    self->require_running_stream(stream);
    self->backend().wait(stream, event.get());
  };
}

void Context::require_sole_nccl() const {
  if (!has_foreign_nccl() || !backend_->has_communicators()) return;
  throw StateError(
      "PyTorch's NCCL backend was started after gradwire began to use NCCL, and the two could "
      "deadlock: start it before gradwire's first GPU tensor, or set GRADWIRE_GPU_ROUTE=staged");
}

void Context::copy(Queue queue, const void* from, void* to, std::size_t bytes) {
  if (bytes == 0 || from == to) return;
  backend_->copy(stream(queue), static_cast<const std::byte*>(from), static_cast<std::byte*>(to),
                 bytes);
}

void Context::copy(Queue queue, const TensorView& from, const TensorView& to) {
  const bool to_dense = to.is_contiguous();
  if (to_dense && from.is_contiguous()) return copy(queue, from.data, to.data, from.bytes());
  const TensorView& strided = to_dense ? from : to;
  Restride kernel{.strided = static_cast<std::byte*>(strided.data),
                  .dense = static_cast<std::byte*>(to_dense ? to.data : from.data),
                  .to_dense = to_dense,
                  .element_bytes = static_cast<unsigned>(size_of(from.dtype)),
                  .dimensions = static_cast<unsigned>(from.shape.size()),
                  .count = from.count()};
  std::ranges::copy(strided.shape, kernel.shape.begin());
  std::ranges::copy(strided.strides, kernel.strides.begin());
  launch_all(*this, queue, std::vector{kernel});
}

bool Context::happens_within(const Event& event, Duration limit) const {
  const TimePoint start = Clock::now();
  while (!has_happened(event)) {
    const Duration waited = Clock::now() - start;
    if (waited >= limit) return false;
    if (waited > 100us) std::this_thread::sleep_for(std::min<Duration>(waited / 8, 1ms));
  }
  return true;
}

void Context::wait(const Event& event) const {
  if (happens_within(event, patience_ == 0ns ? Duration::max() : patience_)) return;
  throw TimeoutError(fmt::format("a stream of GPU {} has not run its work after {} s", index_,
                                 to_seconds(patience_)));
}

TensorView Context::download(const TensorView& tensor) {
  wait(mark(tensor));
  TensorView pinned = allocate_pinned(tensor.dtype, tensor.shape);
  copy(Queue::kIn, tensor, pinned);
  wait(mark(Queue::kIn));
  return pinned;
}

TensorView Context::upload(const TensorView& from, Stream user) {
  TensorView tensor = allocate(from.dtype, from.shape, user);
  const TensorView pinned = allocate_pinned(from.dtype, from.shape);
  gradwire::copy(from, pinned);
  copy(Queue::kIn, pinned, tensor);
  note_use(pinned, stream(Queue::kIn));
  // That stream keeps its own order, and may be behind a sum that waits for other ranks.
  if (user != stream(Queue::kIn)) wait(mark(Queue::kIn));
  return tensor;
}

bool Context::abort(Duration limit) {
  if (!backend_->abort_nccl(limit)) return false;
  try {
    return std::ranges::all_of(kQueues,
                               [&](Queue queue) { return happens_within(mark(queue), limit); });
  } catch (const TransportError&) {
    return true;  // after an error of its own, the device runs nothing more
  } catch (const TimeoutError&) {
    return false;
  }
}

Readiness::Readiness(std::shared_ptr<Context> context, const TensorView* input,
                     const TensorView* output)
    : context_(std::move(context)) {
  for (const TensorView* tensor : {input, output}) {
    if (tensor == nullptr || tensor->device.kind == DeviceKind::kHost) continue;
    const void* const source = tensor->event != nullptr ? tensor->event : tensor->stream;
    if (awaited_.empty()) source_ = source;
    if (awaited_.empty() || source != source_) awaited_.push_back(context_->mark(*tensor));
  }
}

bool Readiness::has_come() {
  std::erase_if(awaited_, [this](const Event& event) { return context_->has_happened(event); });
  return awaited_.empty();
}

void Readiness::hold_up(Queue queue) {
  for (const Event& event : std::exchange(awaited_, {})) {
    context_->backend().wait(context_->stream(queue), event.get());
  }
}

}  // namespace gradwire::gpu

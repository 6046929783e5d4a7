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

Context::Context(std::unique_ptr<Backend> backend, int index, Duration patience)
    : backend_(std::move(backend)), index_(index), patience_(patience) {}

Context::~Context() {
  for (const auto& [size, spares] : spare_memory_) {
    for (const Spare& spare : spares) {
      backend_->free(size.first, spare.memory);
      if (spare.released != nullptr) backend_->destroy_event(spare.released);
    }
  }
  for (RawEvent event : spare_events_) backend_->destroy_event(event);
}

std::byte* Context::reuse(Size size) {
  const std::lock_guard lock(mutex_);
  std::vector<Spare>& spares = spare_memory_[size];
  const auto found = std::ranges::find_if(spares, [this](const Spare& spare) {
    return spare.released == nullptr || backend_->has_happened(spare.released);
  });
  if (found == spares.end()) return nullptr;
  const Spare taken = std::exchange(*found, spares.back());
  spares.pop_back();
  if (taken.released != nullptr) spare_events_.push_back(taken.released);
  return taken.memory;
}

void Context::give_back(Size size, std::byte* memory, std::optional<Stream> user) noexcept {
  try {
    RawEvent released = user ? take_event() : nullptr;
    if (user) backend_->record(released, *user);
    const std::lock_guard lock(mutex_);
    spare_memory_[size].push_back({memory, released});
  } catch (const std::exception&) {
    return;  // CUDA has failed or shut down. The memory is never reused, which is safe.
  }
}

Buffer Context::take(Space space, std::size_t bytes, std::optional<Stream> user) {
  const Size size{space, pooled_bytes(bytes)};
  std::byte* memory = reuse(size);
  if (memory == nullptr) memory = backend_->allocate(space, size.second);
  return {memory, [self = shared_from_this(), size, user](std::byte* released) {
            self->give_back(size, released, user);
          }};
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
  const std::lock_guard lock(mutex_);
  if (spare_events_.empty()) return backend_->create_event();
  RawEvent event = spare_events_.back();
  spare_events_.pop_back();
  return event;
}

Event Context::mark(Stream stream) {
  Event event(take_event(), [self = shared_from_this()](RawEvent released) {
    const std::lock_guard lock(self->mutex_);
    self->spare_events_.push_back(released);
  });
  backend_->record(event.get(), stream);
  return event;
}

Event Context::mark(const TensorView& tensor) {
  return tensor.event == nullptr ? mark(tensor.stream) : Event(Event(), tensor.event);
}

bool Context::has_happened(const Event& event) const { return backend_->has_happened(event.get()); }

void Context::order(Queue earlier, Queue later) {
  backend_->wait(stream(later), mark(earlier).get());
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
  wait(mark(Queue::kIn));
  return tensor;
}

std::shared_ptr<NcclCommunicator> Context::start_nccl(const NcclMember& member) {
  std::shared_ptr<NcclCommunicator> communicator = backend_->start_nccl(member);
  const std::lock_guard lock(mutex_);
  std::erase_if(communicators_, [](const auto& known) { return known.expired(); });
  communicators_.push_back(communicator);
  return communicator;
}

bool Context::abort(Duration limit) {
  {
    const std::lock_guard lock(mutex_);
    for (const auto& known : communicators_) {
      if (const auto communicator = known.lock()) communicator->abort();
    }
  }
  try {
    return std::ranges::all_of(kQueues,
                               [&](Queue queue) { return happens_within(mark(queue), limit); });
  } catch (const TransportError&) {
    return true;  // after an error of its own, the device runs nothing more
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

}  // namespace gradwire::gpu

#include "collectives/device/guarded_backend.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <type_traits>
#include <utility>

#include "gradwire/error.hpp"

namespace gradwire::gpu {

using namespace std::chrono_literals;

/// A call that is under way.
class GuardedBackend::Call {
 public:
  Call(GuardedBackend& backend, const char* doing) : backend_(backend), doing_(doing) {
    const std::lock_guard lock(backend_.mutex_);
    backend_.calls_.push_back(this);
  }
  ~Call() {
    const std::lock_guard lock(backend_.mutex_);
    std::erase(backend_.calls_, this);
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  [[nodiscard]] const char* doing() const { return doing_; }
  /// The watcher adds up its own naps, so the time for which a process was stopped does not count.
  Duration grow_older(Duration nap) { return age_ += nap; }

 private:
  GuardedBackend& backend_;
  const char* doing_;
  Duration age_{};
};

template <class Function>
auto GuardedBackend::guard(const char* doing, Function function) {
  throw_if_late();
  const Call call(*this, doing);
  if constexpr (std::is_void_v<decltype(function())>) {
    function();
    throw_if_late();
  } else {
    auto result = function();
    throw_if_late();
    return result;
  }
}

class GuardedBackend::Communicator final : public NcclCommunicator {
 public:
  Communicator(GuardedBackend& backend, std::shared_ptr<NcclCommunicator> inner)
      : backend_(backend), inner_(std::move(inner)) {}

  void issue(std::span<const NcclCall> calls) override {
    backend_.guard("launch NCCL's kernel", [&] { inner_->issue(calls); });
  }
  bool ready() override {
    return backend_.guard("ask after NCCL", [&] { return inner_->ready(); });
  }
  void close() override { inner_->close(); }
  void abort() noexcept override { inner_->abort(); }
  [[nodiscard]] bool ends_within(Duration limit) const override {
    return inner_->ends_within(limit);
  }

 private:
  GuardedBackend& backend_;
  std::shared_ptr<NcclCommunicator> inner_;
};

GuardedBackend::GuardedBackend(std::unique_ptr<Backend> inner, Duration limit)
    : inner_(std::move(inner)), limit_(limit) {
  if (limit_ > 0ns) watcher_ = std::thread([this] { watch(); });
}

GuardedBackend::~GuardedBackend() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stop_.notify_one();
  if (watcher_.joinable()) watcher_.join();
}

void GuardedBackend::watch() {
  const Duration nap = std::clamp<Duration>(limit_ / 8, 10ms, 1s);
  const Duration grace = std::clamp<Duration>(limit_, 2s, 10s);
  std::unique_lock lock(mutex_);
  while (!stop_.wait_for(lock, nap, [this] { return stopping_; })) {
    bool is_late = false;
    for (Call* call : calls_) {
      const Duration age = call->grow_older(nap);
      if (age <= limit_) continue;
      is_late = true;
      complaint_ = fmt::format(
          "timed out after {:g} s (GRADWIRE_TIMEOUT_SECONDS): CUDA's call to {} was held up by a "
          "kernel that does not end, such as NCCL's when a peer is gone",
          to_seconds(limit_), call->doing());
      if (age <= limit_ + grace) continue;
      // No exception can reach a thread inside the driver, and it may hold the runtime's lock.
      fmt::print(stderr, "gradwire: {}. It is still blocked, so this process ends\n", complaint_);
      std::_Exit(EXIT_FAILURE);
    }
    if (!is_late) continue;
    lock.unlock();
    for (const auto& communicator : communicators()) communicator->abort();
    lock.lock();
  }
}

void GuardedBackend::throw_if_late() const {
  const std::lock_guard lock(mutex_);
  if (!complaint_.empty()) throw TimeoutError(complaint_);
}

std::vector<std::shared_ptr<NcclCommunicator>> GuardedBackend::communicators() const {
  std::vector<std::shared_ptr<NcclCommunicator>> live;
  const std::lock_guard lock(mutex_);
  for (const auto& known : communicators_) {
    if (auto communicator = known.lock()) live.push_back(std::move(communicator));
  }
  return live;
}

bool GuardedBackend::abort_nccl(Duration limit) {
  const auto live = communicators();
  // All at once: one's kernel may be queued behind another's.
  for (const auto& communicator : live) communicator->abort();
  const bool ended =
      std::ranges::all_of(live, [&](const auto& one) { return one->ends_within(limit); });
  const std::lock_guard lock(mutex_);
  complaint_.clear();
  return ended;
}

std::byte* GuardedBackend::allocate(Space space, std::size_t bytes) {
  return guard("allocate memory", [&] { return inner_->allocate(space, bytes); });
}

void GuardedBackend::free(Space space, std::byte* memory) noexcept {
  const Call call(*this, "free memory");
  inner_->free(space, memory);
}

RawEvent GuardedBackend::create_event() {
  return guard("make an event", [&] { return inner_->create_event(); });
}

void GuardedBackend::destroy_event(RawEvent event) noexcept {
  const Call call(*this, "destroy an event");
  inner_->destroy_event(event);
}

void GuardedBackend::record(RawEvent event, Stream stream) {
  guard("record an event", [&] { inner_->record(event, stream); });
}

bool GuardedBackend::has_happened(RawEvent event) {
  return guard("ask after an event", [&] { return inner_->has_happened(event); });
}

void GuardedBackend::wait(Stream stream, RawEvent event) {
  guard("make a stream wait", [&] { inner_->wait(stream, event); });
}

bool GuardedBackend::is_capturing(Stream stream) {
  return guard("ask after a stream", [&] { return inner_->is_capturing(stream); });
}

void GuardedBackend::copy(Stream stream, const std::byte* from, std::byte* to, std::size_t bytes) {
  guard("copy", [&] { inner_->copy(stream, from, to, bytes); });
}

void GuardedBackend::launch(Stream stream, const Launch& launch) {
  guard("launch a kernel", [&] { inner_->launch(stream, launch); });
}

NcclId GuardedBackend::new_nccl_id() {
  return guard("start NCCL", [&] { return inner_->new_nccl_id(); });
}

std::unique_ptr<NcclCommunicator> GuardedBackend::start_nccl(const NcclMember& member) {
  std::shared_ptr<NcclCommunicator> started =
      guard("start NCCL", [&] { return inner_->start_nccl(member); });
  const std::lock_guard lock(mutex_);
  std::erase_if(communicators_, [](const auto& known) { return known.expired(); });
  communicators_.push_back(started);
  return std::make_unique<Communicator>(*this, std::move(started));
}

}  // namespace gradwire::gpu

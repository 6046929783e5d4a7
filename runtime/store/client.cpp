#include "runtime/store/client.hpp"

#include <fmt/format.h>

#include "gradwire/limits.hpp"
#include "runtime/api/access.hpp"
#include "runtime/driver.hpp"

namespace gradwire::store {
namespace {

std::size_t fragment_bytes_in(const Driver& driver) {
  const Settings& settings = driver.connection().settings;
  return fragment_bytes(settings.pace, settings.shared_memory, driver.topology().hosts());
}

}  // namespace

Client::Client(Runtime& runtime, StoreOptions store_options)
    : rank(runtime.rank()),
      size(runtime.size()),
      options(store_options),
      catalog(size, fragment_bytes_in(*GroupAccess::driver(runtime))),
      driver_(GroupAccess::driver(runtime)) {
  driver_->require_running();
  driver_->with_coordinator([&](Coordinator& coordinator) {
    const Channel channel = coordinator.reserve_channel();
    const auto service = std::make_shared<StoreService>(coordinator, channel, options);
    coordinator.open(channel, service);
    service_ = service;
  });
  try {
    // A rank drops messages for a store that it has not opened, so none may be sent before this.
    const auto here = allocate(DType::kUInt8, {1});
    here.values<std::uint8_t>().front() = 1;
    if (runtime.allgather(here, {.name = "gradwire.open_store"}).shape.front() != size) {
      throw PeerError("making a KVStore needs every rank, and one has called join");
    }
  } catch (...) {
    try_with_service([](StoreService& service) { service.discard(); });
    throw;
  }
}

void Client::with_service(const std::function<void(StoreService&)>& use) {
  driver_->require_running();
  driver_->with_coordinator([&](Coordinator& coordinator) {
    if (coordinator.failure()) std::rethrow_exception(coordinator.failure());
    const auto service = service_.lock();
    if (!service) throw StateError(kClosedMessage);
    use(*service);
  });
}

void Client::try_with_service(const std::function<void(StoreService&)>& use) noexcept {
  try {
    driver_->with_coordinator([&](Coordinator& coordinator) {
      if (const auto service = service_.lock(); service && !coordinator.failure()) use(*service);
    });
  } catch (const StateError&) {
    return;  // in a forked child the service is the parent's business
  }
}

Handle Client::handle(std::shared_ptr<Completion> completion) const {
  return {std::move(completion), driver_};
}

gpu::Port& Client::gpu() const {
  driver_->require_running();
  return driver_->gpu();
}

void Client::submit(std::vector<Transfer> transfers, bool will_wait) {
  driver_->require_running();  // before the lock, which a fork may have caught taken
  const std::lock_guard lock(leaving_mutex_);
  const auto service = service_.lock();
  if (left_ || !service) throw StateError(kClosedMessage);
  const std::size_t count = transfers.size();
  if (submitted_ + count - service->worker().ended() > kMaxPendingOperations) {
    throw InvalidArgument(
        fmt::format("a worker may have at most {} pushes and pulls pending: wait for some first",
                    kMaxPendingOperations));
  }
  track_staging(transfers);
  // Queued, so that a trainer never waits for the lock of a coordinator that is streaming.
  driver_->enqueue([service, transfers = std::move(
                                 transfers)]() mutable { service->submit(std::move(transfers)); },
                   /*wake=*/!will_wait);
  submitted_ += count;
}

void Client::track_staging(const std::vector<Transfer>& transfers) {
  for (const Transfer& transfer : transfers) {
    if (transfer.kind != PushKind::kStaged || staged_.contains(transfer.key)) continue;
    throw StateError(
        fmt::format("no gradient is staged for the store's key {}: call stage_async first",
                    to_string(catalog.keys()[transfer.key]->key)));
  }
  for (const Transfer& transfer : transfers) {
    if (transfer.verb == Verb::kStage) staged_.insert(transfer.key);
    if (transfer.kind == PushKind::kStaged && pushes(transfer.verb)) staged_.erase(transfer.key);
  }
}

Handle Client::submit(Transfer transfer) {
  Handle pending = handle(transfer.completion);
  std::vector<Transfer> transfers;
  transfers.push_back(std::move(transfer));
  submit(std::move(transfers));
  return pending;
}

void Client::install(std::vector<KeyShard> key_shards) {
  with_service([&](StoreService& service) {
    for (KeyShard& key_shard : key_shards) service.install(std::move(key_shard));
  });
}

void Client::require_supported(const Optimizer& optimizer) const {
  if (optimizer.clip_norm && options.mode != StoreMode::kSync) {
    throw InvalidArgument("clip_norm needs a sync store: use clip_value in an async one");
  }
}

void Client::close() {
  const std::lock_guard lock(collective_mutex);
  if (!begin_leaving()) return;
  const auto ended = std::make_shared<Completion>();
  bool running = false;
  try_with_service([&](StoreService& service) {
    service.worker().leave(WorkerState::kClosed);
    service.worker().settle(std::nullopt, ended);
    running = true;
  });
  if (running) handle(ended).wait();
}

void Client::abandon() noexcept {
  if (begin_leaving()) try_with_service([](StoreService& service) { service.leave(); });
}

bool Client::begin_leaving() {
  const std::lock_guard lock(leaving_mutex_);
  return !std::exchange(left_, true);
}

}  // namespace gradwire::store

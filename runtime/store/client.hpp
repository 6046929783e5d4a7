// What lies behind a KVStore: its catalog, and the way from any thread to its service.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "runtime/store/catalog.hpp"
#include "runtime/store/service/store_service.hpp"

namespace gradwire::store {

class Client {
 public:
  /// Collective.
  Client(Runtime& runtime, StoreOptions store_options);
  ~Client() { abandon(); }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;

  /// Runs `use` under the coordinator's lock. Throws if the service is gone or the job has failed.
  void with_service(const std::function<void(StoreService&)>& use);
  /// Does nothing in those cases.
  void try_with_service(const std::function<void(StoreService&)>& use) noexcept;

  [[nodiscard]] Handle handle(std::shared_ptr<Completion> completion) const;
  [[nodiscard]] gpu::Port& gpu() const;
  [[nodiscard]] const Driver& driver() const { return *driver_; }
  /// A caller that `will_wait` at once does the work itself, so no other thread need wake.
  void submit(std::vector<Transfer> transfers, bool will_wait = false);
  Handle submit(Transfer transfer);

  /// Hands the shard new or changed key shards.
  void install(std::vector<KeyShard> key_shards);
  /// Throws InvalidArgument for an optimizer that this store's mode cannot run.
  void require_supported(const Optimizer& optimizer) const;

  void close();
  /// Leaves as a lost worker, unless it has closed.
  void abandon() noexcept;

  const int rank;
  const int size;
  const StoreOptions options;
  Catalog catalog;
  /// Held for the whole of a collective call.
  std::mutex collective_mutex;

 private:
  /// Returns whether this is the first time.
  bool begin_leaving();
  /// Refuses the use of a staged gradient that the shards do not have.
  void track_staging(const std::vector<Transfer>& transfers);

  std::shared_ptr<Driver> driver_;
  /// The coordinator owns it, and frees the shard once every worker has left.
  std::weak_ptr<StoreService> service_;
  /// Keeps a submission from slipping in behind the worker's leaving.
  std::mutex leaving_mutex_;
  bool left_ = false;
  std::uint64_t submitted_ = 0;
  /// The keys for which the shards hold a gradient of this worker.
  std::set<std::size_t> staged_;
};

}  // namespace gradwire::store

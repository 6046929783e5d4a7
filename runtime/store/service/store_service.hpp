// One rank's store, as the coordinator runs it: a worker and a shard that share one outbox.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "runtime/service.hpp"
#include "runtime/store/service/allgather.hpp"
#include "runtime/store/service/server/server.hpp"
#include "runtime/store/service/worker/worker.hpp"

namespace gradwire::store {

inline constexpr const char* kClosedMessage =
    "this rank has left the store: it was closed, or a collective call on it was interrupted";

/// The size of a dense key's pieces and of a table's fragments.
std::size_t fragment_bytes(const PaceSettings& settings, bool may_share_memory, int hosts);

class StoreService final : public Service {
 public:
  StoreService(ServiceHost& host, Channel channel, StoreOptions options);

  /// Adds the key with the next id, or replaces what the shard holds of an older one.
  void install(KeyShard key_shard);
  /// Forgets the keys from `id` on, which nobody has used.
  void truncate(std::size_t id);
  /// The accesses of one call. They fail if the worker has left, or the job has failed.
  void submit(std::vector<Transfer> transfers);
  /// Keeps what other threads submit during a collective call out of its way.
  void pause() { paused_.emplace(); }
  void resume();
  void contribute(std::shared_ptr<Allgather> allgather);
  Payloads& payloads() { return payloads_; }
  Worker& worker() { return worker_; }
  Server& server() { return server_; }

  /// Ends a store that never came into use, without waiting for the other ranks.
  void discard() { discarded_ = true; }

  void on_message(int source, ConstBytes body) override;
  bool step() override;
  [[nodiscard]] PollHint poll_hint() const override;
  [[nodiscard]] std::optional<TimePoint> waiting_since() const override;
  void investigate() override;
  [[nodiscard]] std::string describe_wait() const override;
  void on_join(bool joined) override;
  void leave() override;
  [[nodiscard]] bool finished() const override {
    return discarded_ || (roster_.all_drained() && outbox_.idle());
  }
  void fail(const std::exception_ptr& error) override;

 private:
  /// What the shards have said since the last inquiry.
  struct Findings {
    RankSet answered;
    RankSet silent;
    std::map<std::size_t, RankSet> holdups;
  };

  void on_record(int source, Record record, WireReader& reader);
  void on_request(int worker, WireReader& reader);
  void answer(int worker);
  void on_answer(int shard, WireReader& reader);

  ServiceHost& host_;
  Roster roster_;
  Outbox outbox_;
  Payloads payloads_;
  Worker worker_;
  Server server_;
  Allgathers allgathers_;
  std::size_t keys_ = 0;
  std::optional<std::vector<std::vector<Transfer>>> paused_;
  std::optional<Findings> findings_;
  std::exception_ptr failure_;
  bool discarded_ = false;
};

}  // namespace gradwire::store

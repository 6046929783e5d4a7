// A rank's shard of the store: it queues the workers' requests, runs each piece's rounds and
// answers pulls, whatever the rank's own trainer is doing.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "runtime/store/model/key.hpp"
#include "runtime/store/service/norm.hpp"
#include "runtime/store/service/protocol.hpp"
#include "runtime/store/service/request_queue.hpp"
#include "runtime/store/service/roster.hpp"
#include "runtime/store/service/round.hpp"

namespace gradwire::store {

class Server {
 public:
  Server(int rank, StoreOptions options, const Roster& roster, Outbox& outbox, Stats& stats);

  /// Adds the key with the next id, or replaces what is held of an older one.
  void install(KeyShard key_shard);
  /// Forgets the keys from `id` on, which nobody has used.
  void truncate(std::size_t id);
  [[nodiscard]] const KeyShard& key_shard(std::size_t id) const { return keys_[id].key_shard; }
  /// The key shards must have the state arrays that it needs.
  void set_optimizer(std::optional<Optimizer> optimizer) { optimizer_ = std::move(optimizer); }
  [[nodiscard]] bool clips() const { return optimizer_ && optimizer_->clip_norm; }

  /// Puts the overwrites that wait for an update into the values. No pull may be under way.
  void apply_overwrites();

  void on_request(int worker, Request request);
  void on_squares(int shard, WireReader& reader) { tally_.on_squares(shard, reader); }
  void on_norm(const CallNorm& result);
  void on_roster_change();

  /// For each key on which `worker` has a request queued, the workers that it waits for.
  [[nodiscard]] std::map<std::size_t, RankSet> holdups(int worker) const;

 private:
  struct ServedKey;
  /// Values for the shard's arrays from `offset` on, in the key's type.
  struct Overwrite {
    std::size_t offset = 0;
    SharedBytes values{};
  };
  struct ServedPiece {
    ServedKey* key = nullptr;
    Piece where{};
    /// By worker. None is empty.
    std::map<int, RequestQueue> queues{};
    /// The epoch whose requests it is serving.
    std::uint64_t epoch = 0;
    /// Under a staleness bound, each worker's pushes in this epoch.
    std::vector<std::int64_t> pushes{};
    /// A round's sum while it waits for the norm, and whose pushes it holds.
    std::optional<RoundSum> clipping{};
    std::vector<int> pushers{};
    /// By worker.
    std::map<int, SharedBytes> staged{};
    /// By worker, the lowest rank last.
    std::multimap<int, Overwrite, std::greater<>> overwrites{};
    /// The last round's sum, if a push asked to keep it.
    SharedBytes kept_sum{};
  };
  struct ServedKey {
    KeyShard key_shard;
    std::vector<ServedPiece> pieces;
  };
  /// Who keeps a round or a stale pull waiting.
  struct Absent {
    int late = 0;
    std::optional<int> lost{};
  };

  void deposit(ServedPiece& piece, int worker, const Request& request);
  static void apply_overwrites(ServedPiece& piece);
  /// All of the piece, in the key's type.
  static SharedBytes as_reply(const ServedPiece& piece, const RoundSum& sum);
  /// Makes the worker's staged gradient the request's payload, and returns what holds it.
  static SharedBytes claim_staged(ServedPiece& piece, int worker, Request& request);

  void advance(ServedPiece& piece);
  void answer_previews(ServedPiece& piece);
  bool enter_epoch(ServedPiece& piece) const;
  void start_replies(ServedPiece& piece);
  void reply(ServedPiece& piece, int worker);
  [[nodiscard]] double number_for(const ServedPiece& piece, Verb verb) const;

  /// Each returns whether any push left its queue.
  bool run_round(ServedPiece& piece);
  bool run_first_push(ServedPiece& piece);
  static RoundSum sum_pushes(const ServedPiece& piece, bool may_borrow);
  void update(ServedPiece& piece, const RoundSum& sum, double clip_factor);
  void release_pushes(ServedPiece& piece, std::optional<Failure> failure);
  void notify_failure(int worker, Ticket ticket, Failure failure);

  /// Whether `worker` may yet push in the piece's epoch.
  [[nodiscard]] bool takes_part(const ServedPiece& piece, int worker) const;
  /// Whether `reader`'s pull, or in a synchronous store the next round, must wait for `worker`.
  [[nodiscard]] bool holds_up(const ServedPiece& piece, int worker, int reader) const;
  [[nodiscard]] Absent absent(const ServedPiece& piece, int reader) const;

  int rank_;
  StoreOptions options_;
  const Roster& roster_;
  Outbox& outbox_;
  Stats& stats_;
  NormTally tally_;
  std::optional<Optimizer> optimizer_;
  /// Pieces point into it, and it keeps their addresses.
  std::deque<ServedKey> keys_;
  std::unordered_map<std::uint64_t, std::vector<ServedPiece*>> awaiting_norm_;
};

}  // namespace gradwire::store

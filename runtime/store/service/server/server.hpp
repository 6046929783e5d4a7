// A rank's shard of the store: it queues the workers' requests, runs each piece's rounds and
// answers pulls, whatever the rank's own trainer is doing.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "runtime/store/model/key_shard.hpp"
#include "runtime/store/service/server/norm.hpp"
#include "runtime/store/service/server/occupancies.hpp"
#include "runtime/store/service/server/request_queue.hpp"
#include "runtime/store/service/server/round.hpp"
#include "runtime/store/service/wire/payloads.hpp"
#include "runtime/store/service/wire/protocol.hpp"
#include "runtime/store/service/wire/roster.hpp"

namespace gradwire::store {

class Server {
 public:
  Server(int rank, StoreOptions options, const Roster& roster, Outbox& outbox, Payloads& payloads,
         Stats& stats);

  /// Adds the key with the next id, or replaces what is held of an older one.
  void install(KeyShard key_shard);
  /// Forgets the keys from `id` on, which nobody has used.
  void truncate(std::size_t id);
  [[nodiscard]] const KeyShard& key_shard(std::size_t id) const { return keys_[id].key_shard; }

  /// Puts the overwrites that wait for an update into the values. No pull may be under way.
  void apply_overwrites();

  void on_request(int worker, Request request);
  void on_squares(int shard, WireReader& reader) { tally_.on_squares(shard, reader); }
  void on_norm(const CallNorm& result);
  void on_occupancy(int shard, WireReader& reader);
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
  /// A round that has been summed, and has yet to change anything.
  struct OpenRound {
    RoundSum sum{};
    double clip_factor = 1;
    RoundRows rows{};
    /// What the shard has told the others that it would hold, if max_rows needs that.
    std::optional<std::size_t> reported_rows{};
    std::optional<Failure> failure{};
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
    /// A round while it waits for other shards, and whose pushes it holds.
    std::unique_ptr<OpenRound> open{};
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
  /// Makes the worker's staged gradient the request's payload.
  static void claim_staged(ServedPiece& piece, int worker, Request& request);

  void advance(ServedPiece& piece);
  void answer_previews(ServedPiece& piece);
  bool enter_epoch(ServedPiece& piece) const;
  void start_replies(ServedPiece& piece);
  void reply(ServedPiece& piece, int worker);
  static std::array<double, 2> numbers_for(const ServedPiece& piece, Verb verb);

  /// Each returns whether any push left its queue.
  bool run_round(ServedPiece& piece);
  bool run_first_push(ServedPiece& piece);
  bool run_unclipped(ServedPiece& piece);
  bool find_rows(ServedPiece& piece, OpenRound round);
  static RoundSum sum_pushes(const ServedPiece& piece, bool may_borrow,
                             std::byte* destination = nullptr);
  void report_occupancy(ServedPiece& piece, std::size_t oldest);
  void end_round(ServedPiece& piece, OpenRound& round, std::size_t rows_to_drop);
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
  Payloads& payloads_;
  Stats& stats_;
  NormTally tally_;
  Occupancies occupancies_;
  /// Pieces point into it, and it keeps their addresses.
  std::deque<ServedKey> keys_;
  std::unordered_map<std::uint64_t, std::vector<ServedPiece*>> awaiting_norm_;
};

}  // namespace gradwire::store

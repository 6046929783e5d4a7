// What a store's ranks say to one another. A message is a run of records, so small keys, notices
// and acknowledgements share one.
//
// Rounds carry no numbers. A shard keeps each worker's requests to a piece in the order made, and a
// round is the first push of each. An epoch is the time between two joins.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "collectives/reduce/copy.hpp"
#include "collectives/shm/shared_cells.hpp"
#include "common/wire.hpp"
#include "gradwire/compression.hpp"
#include "gradwire/store.hpp"
#include "runtime/outbox.hpp"
#include "runtime/store/model/key.hpp"

namespace gradwire::store {

enum class Record : std::uint8_t {
  kRequest = Outbox::kFirstRecord,  // worker to shard: a Request
  kApplied,      // shard to worker: one piece of this ticket's push has left its queue
  kFailed,       // shard to worker, ahead of kApplied or kReply: a ticket and a Failure
  kReply,        // shard to worker: a ticket, a fragment and its values
  kWorkerState,  // worker to all: a WorkerState
  kSquares,      // shard to a push call's tallier: one piece's share of the norm
  kNorm,         // and back
  kOccupancy,    // shard to shard: a key, and how full its part is
  kAllgather,    // a rank's word in a collective call
  kInquiry,      // worker to all: what holds up my requests?
  kAnswer,
};

enum class Verb : std::uint8_t {
  kPush,
  kPushPull,
  kPull,
  kRate,       // reads the learning rate
  kSum,        // reads the last round's summed gradient
  kWaiting,    // counts the pushes that the next round has so far
  kRowCounts,  // reads how many rows a table's part holds, and has evicted
  kIds,        // reads the ids of an unbounded table's rows, by their indexes on the shard
  kStage,      // leaves a gradient on the shard, for a later push
  kPreview,    // brings a gradient, and reads the sum that the next round would have
  kOverwrite,  // replaces the value that the next update starts from
  kAssign,     // writes rank 0's value into a new key
};

constexpr std::string_view noun(Verb verb) {
  constexpr std::array<std::string_view, 12> kNouns{
      "push",       "pushpull", "pull",  "learning_rate", "pull_sum",  "pushes_waiting",
      "row_counts", "row_ids",  "stage", "preview",       "overwrite", "init"};
  return kNouns[static_cast<std::size_t>(verb)];
}

constexpr bool pushes(Verb verb) { return verb == Verb::kPush || verb == Verb::kPushPull; }
/// Whether its gradient goes into a sum.
constexpr bool sums(Verb verb) { return pushes(verb) || verb == Verb::kPreview; }
/// Whether a shard takes it on arrival, outside the worker's queue.
constexpr bool deposits(Verb verb) {
  return verb == Verb::kStage || verb == Verb::kOverwrite || verb == Verb::kAssign;
}
constexpr bool writes(Verb verb) { return sums(verb) || deposits(verb); }
constexpr bool reads(Verb verb) { return verb != Verb::kPush && !deposits(verb); }
/// Whether a piece's reply is two float64.
constexpr bool reads_numbers(Verb verb) {
  return verb == Verb::kRate || verb == Verb::kWaiting || verb == Verb::kRowCounts;
}

/// Numbers a worker's accesses to keys, in the order made.
using Ticket = std::uint64_t;

/// The keys of one push call, under clip_norm.
struct PushCall {
  /// A hash of the keys and their rounds, or 0 with no clip_norm.
  std::uint64_t id = 0;
  std::uint64_t pieces = 0;
};

struct Failure {
  enum Cause : std::uint8_t { kWorkerLost, kCallsDiffer, kRoundTooLarge, kOutOfMemory };
  Cause cause = kWorkerLost;
  /// The lost worker, one whose call differs, or else the shard; -1 if that is not known.
  int rank = -1;
  /// Those of the round that is too large, or those that have filled the memory.
  std::uint64_t rows = 0;

  [[nodiscard]] bool comes_before_the_sum() const { return cause <= kCallsDiffer; }
  void write(WireWriter& writer) const;
  static Failure read(WireReader& reader);
};

/// One fragment of an access: what a worker asks of one piece, or as much as fits a slice.
struct Request {
  Verb verb = Verb::kPush;
  Ticket ticket = 0;
  std::size_t fragment = 0;
  std::size_t key = 0;
  std::size_t piece = 0;
  std::uint64_t epoch = 0;
  int priority = 0;
  /// Whether it ends what the access has for this piece.
  bool last = true;
  bool keep_sum = false;
  /// A push that brings no gradient. A round of only these is no step of the optimizer.
  bool abstains = false;

  /// It addresses these rows, ascending, if it is sparse, and otherwise these elements.
  bool sparse = false;
  std::vector<std::int64_t> rows{};
  /// The rows are an unbounded table's ids, which lie too far apart for differences to be short.
  bool raw_ids = false;
  std::size_t first = 0;
  std::size_t count = 0;

  PushKind kind = PushKind::kTerm;
  Compression compression{};
  PushCall call{};
  /// Of a verb that writes. It is empty if the gradient was staged.
  ConstBytes payload{};
  /// Unless one of these is set, the payload goes with its message.
  std::shared_ptr<const void> keeper{};
  std::shared_ptr<SharedCells::Hold> cell{};

  /// A dense pull or pushpull of the shard's own worker. The shard reads the gradient from the
  /// caller's tensor, and writes to `destination`, so neither it nor its reply has a payload.
  bool in_place = false;
  Bytes destination{};
  CopyTarget target = CopyTarget::kCache;

  /// Calls visit(offset in the shard's columns, count) for each run that it addresses.
  template <class Visit>
  void for_each_run(const KeyInfo& info, const Piece& where, Visit visit) const {
    if (!sparse) return visit(where.offset + first - where.first, count);
    const std::size_t width = info.row_width();
    for (const std::int64_t row : rows) {
      const RowSpan span(info, where, width, row);
      visit(where.offset + span.first - where.first, span.count);
    }
  }
  [[nodiscard]] std::size_t elements(const KeyInfo& info, const Piece& where) const;
  [[nodiscard]] bool has_payload() const { return writes(verb) && !in_place; }
};

/// Both leave out the payload, which follows.
void write_request(WireWriter& writer, const Request& request);
Request read_request(WireReader& reader);
/// Starts the reply to it.
void write_reply(WireWriter& writer, const Request& request);

}  // namespace gradwire::store

// What a store's ranks say to one another. A message is a run of records, so small keys, notices
// and acknowledgements share one.
//
// Rounds carry no numbers. A shard keeps each worker's requests to a piece in the order made, and a
// round is the first push of each. An epoch is the time between two joins.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "common/wire.hpp"
#include "gradwire/compression.hpp"

namespace gradwire::store {

enum class Record : std::uint8_t {
  kAckRequest,  // the message counts against its sender's window
  kAck,         // how many of those have arrived since the last kAck, and the pacer's window
  kRequest,     // worker to shard: a Request
  kApplied,     // shard to worker: one piece of this ticket's push has left its queue
  kFailed,      // shard to worker, ahead of kApplied or kReply: a ticket and a Failure
  kReply,       // shard to worker: a ticket, a fragment and its values
  kStanding,    // worker to all: a Standing
  kSquares,     // shard to a push call's tallier: one piece's share of the norm
  kNorm,        // and back
  kMeeting,     // a rank's word in a collective call
  kInquiry,     // worker to all: what holds up my requests?
  kAnswer,
};

enum class Verb : std::uint8_t {
  kPush,
  kPushPull,
  kPull,
  kRate,    // reads the learning rate
  kAssign,  // writes rank 0's value into a new key
};

constexpr std::string_view noun(Verb verb) {
  constexpr std::array<std::string_view, 5> kNouns{"push", "pushpull", "pull", "learning_rate",
                                                   "init"};
  return kNouns[static_cast<std::size_t>(verb)];
}

constexpr bool pushes(Verb verb) { return verb == Verb::kPush || verb == Verb::kPushPull; }
constexpr bool writes(Verb verb) { return pushes(verb) || verb == Verb::kAssign; }
constexpr bool reads(Verb verb) { return verb != Verb::kPush && verb != Verb::kAssign; }

/// Numbers a worker's accesses to keys, in the order made.
using Ticket = std::uint64_t;

/// The keys of one push call, under clip_norm.
struct PushCall {
  /// A hash of the keys and their rounds, or 0 with no clip_norm.
  std::uint64_t id = 0;
  std::uint64_t pieces = 0;
};

struct Failure {
  enum Cause : std::uint8_t { kWorkerLost, kCallsDiffer };
  Cause cause = kWorkerLost;
  /// The lost worker, or one whose call differs; -1 if that is not known.
  int rank = -1;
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

  /// It addresses these rows, ascending, if it is sparse, and otherwise these elements.
  bool sparse = false;
  std::vector<std::size_t> rows{};
  std::size_t first = 0;
  std::size_t count = 0;

  Compression compression{};
  PushCall call{};
  /// Of a verb that writes.
  ConstBytes payload{};
};

/// Writes all but the payload, which begin_payload and its bytes must follow if the verb writes.
void write_request(WireWriter& writer, const Request& request);
/// The payload points into the message.
Request read_request(WireReader& reader);

/// Pads the message so that the `bytes` that follow are aligned for any element type.
void begin_payload(WireWriter& writer, std::size_t bytes);
ConstBytes read_payload(WireReader& reader);

}  // namespace gradwire::store

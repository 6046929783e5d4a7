// What a store or a sender sends unasked, as messages of several records. Fragments leave by
// priority as the rank's window has room, and hold it until they are acknowledged. Notices skip it.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "runtime/service.hpp"

namespace gradwire {

class Outbox {
 public:
  /// Each record starts with its kind. The lower ones are the outbox's own.
  static constexpr std::uint8_t kFirstRecord = 2;
  /// Writes the fragment with this index, to the writer that fragment_to gives it.
  using Emit = std::function<void(std::size_t)>;

  /// `peers` describes the ranks that it sends to. A `mark` starts each message's body.
  Outbox(ServiceHost& host, Channel channel, JobShape peers, std::optional<std::uint8_t> mark = {});

  /// Queues one fragment or more. They are written only when their turn comes.
  void enqueue(int priority, std::size_t fragments, Emit emit);
  /// Where to write a record of about `bytes`. Like notice's, it lasts until the next call.
  /// `bytes_beside` it, as in shared memory, count against the window too.
  WireWriter& fragment_to(int peer, std::size_t bytes, std::size_t bytes_beside = 0);

  /// Starts a small record that leaves in this step, after all that was written before it.
  template <class Record>
  WireWriter& notice(int peer, Record record) {
    WireWriter& writer = message_to(peer, 0);
    writer.choice(record);
    return writer;
  }

  /// Reads a message from the peer's outbox. on_record(kind, reader) reads each record up to
  /// `last`.
  template <class Record, class OnRecord>
  void read(int peer, ConstBytes body, Record last, OnRecord on_record) {
    for (WireReader reader(body); !reader.rest().empty();) {
      const std::uint64_t kind = reader.number(static_cast<std::uint64_t>(last));
      if (kind >= kFirstRecord) {
        on_record(static_cast<Record>(kind), reader);
      } else {
        on_own_record(peer, static_cast<OwnRecord>(kind), reader);
      }
    }
  }

  /// Fills its share of the window and posts what has been written. Returns whether it did
  /// anything.
  bool step();
  /// Whether all has been posted, and whether it has arrived too.
  [[nodiscard]] bool idle() const { return queue_.empty() && written_to_.empty(); }
  [[nodiscard]] bool is_acknowledged() const { return idle() && flow_.bytes_in_flight() == 0; }

  /// How long the link stays busy unattended; zero if it needs polling, unset if it is idle.
  [[nodiscard]] std::optional<Duration> nap() const;
  /// Since when some peer has owed an acknowledgement, and sent none.
  [[nodiscard]] std::optional<TimePoint> unacknowledged_since() const;
  /// The peers that have owed an acknowledgement for longer than any healthy one takes.
  [[nodiscard]] RankSet silent_peers() const;

 private:
  enum class OwnRecord : std::uint8_t {
    kAckRequest,  // the message counts against its sender's window
    kAck,         // how many of those have arrived since the last kAck, and the window's size
  };
  struct Peer {
    std::optional<WireWriter> message;
    /// The bytes of `message` that fragments have announced.
    std::size_t fragment_bytes = 0;
    std::size_t acks_owed = 0;
    /// The messages that it has not acknowledged, and since when it has been silent.
    std::deque<Flow::Transfer> in_flight;
    TimePoint since{};
    /// Its own, as of its last acknowledgement.
    std::size_t window_bytes = 0;
  };
  struct Queued {
    std::size_t fragments;
    Emit emit;
  };

  void on_own_record(int peer, OwnRecord record, WireReader& reader);
  WireWriter& message_to(int peer, std::size_t expected_bytes);
  void post(int peer);
  [[nodiscard]] std::size_t message_limit() const;
  [[nodiscard]] bool has_room() const;

  ServiceHost& host_;
  Channel channel_;
  std::optional<std::uint8_t> mark_;
  Flow flow_;
  SliceQueue queue_;
  int priority_ = 0;
  std::unordered_map<OperationId, Queued> queued_;
  OperationId next_id_ = 0;
  std::map<int, Peer> peers_;
  std::vector<int> written_to_;
  /// Of fragments for other ranks, in messages that are still being written.
  std::size_t unposted_bytes_ = 0;
  std::size_t bytes_this_step_ = 0;
  std::size_t largest_fragment_ = 0;
  std::size_t largest_peer_window_ = 0;
};

}  // namespace gradwire

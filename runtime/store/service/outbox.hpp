// Everything that a rank's store sends, as a worker and as a shard. Fragments leave by priority
// through one acknowledged window, so the socket buffers stay short and an urgent key overtakes.
// Notices skip the window.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <optional>
#include <unordered_map>
#include <vector>

#include "runtime/service.hpp"
#include "runtime/store/service/protocol.hpp"

namespace gradwire::store {

class Outbox {
 public:
  /// Writes the fragment with this index, to the writer that fragment_to gives it.
  using Emit = std::function<void(std::size_t)>;

  Outbox(ServiceHost& host, Channel channel);

  /// Queues one fragment or more. They are written only when their turn comes.
  void enqueue(int priority, std::size_t fragments, Emit emit);
  /// Where to write a record of about `bytes`. Like notice's, it lasts until the next call.
  WireWriter& fragment_to(int peer, std::size_t bytes);

  /// Starts a small record that leaves in this step, after all that was written before it.
  WireWriter& notice(int peer, Record record);

  void on_ack_request(int peer);
  void on_ack(int peer, WireReader& reader);

  /// Fills the window and posts what has been written. Returns whether it did anything.
  bool step();
  [[nodiscard]] bool idle() const { return queue_.empty() && written_to_.empty(); }

  /// How long the link stays busy unattended; zero if it needs polling, unset if it is idle.
  [[nodiscard]] std::optional<Duration> nap() const;
  /// The peers that have owed an acknowledgement for longer than any healthy one takes.
  [[nodiscard]] RankSet silent_peers() const;

 private:
  struct Peer {
    std::optional<WireWriter> message;
    /// The bytes of `message` that fragments have announced.
    std::size_t fragment_bytes = 0;
    std::size_t acks_owed = 0;
    /// The sizes of the messages that it has not acknowledged, and since when it has been silent.
    std::deque<std::size_t> in_flight;
    TimePoint since{};
    /// What its own pacer chose, as of its last acknowledgement.
    std::size_t window_bytes = 0;
  };
  struct Queued {
    std::size_t fragments;
    Emit emit;
  };

  WireWriter& message_to(int peer, std::size_t expected_bytes);
  void post(int peer);
  void measure_link(std::size_t acknowledged_bytes);
  [[nodiscard]] std::size_t message_limit() const;
  [[nodiscard]] bool window_open() const;

  ServiceHost& host_;
  Channel channel_;
  Pacer pacer_;
  SliceQueue queue_;
  std::unordered_map<OperationId, Queued> queued_;
  OperationId next_id_ = 0;
  std::vector<Peer> peers_;
  std::vector<int> written_to_;
  std::size_t bytes_in_flight_ = 0;
  /// The unacknowledged messages to other hosts, and the acknowledged bytes that the pacer has yet
  /// to hear of.
  std::size_t link_messages_ = 0;
  std::size_t run_bytes_ = 0;
  std::size_t bytes_this_step_ = 0;
  std::size_t largest_fragment_ = 0;
  std::size_t largest_peer_window_ = 0;
};

}  // namespace gradwire::store

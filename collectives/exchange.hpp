// One slice in flight: its coroutine, its transfers and the buffers that they use.
//
// MPI cannot cancel a transfer. After a failure an Exchange is therefore kept, never destroyed,
// and the only memory that it ever shows MPI is its own or has an owner that can be kept too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <forward_list>
#include <vector>

#include "collectives/fabric.hpp"
#include "collectives/task.hpp"
#include "common/time.hpp"

namespace gradwire {

/// A message that is being received.
struct Incoming {
  Bytes room;
  std::size_t length = 0;
  [[nodiscard]] ConstBytes bytes() const { return room.first(length); }
};

struct Traffic {
  std::size_t sent_bytes = 0;
  std::size_t link_sent_bytes = 0;
  std::size_t link_received_bytes = 0;
  std::size_t largest_link_message_bytes = 0;
  /// How often it crosses a link, one message after another.
  int hops = 1;
  std::size_t bytes_before_compression = 0;
  std::size_t bytes_after_compression = 0;
  Duration in_codecs{};
};

class Exchange {
 public:
  /// `position` is the slice's number in the group's schedule.
  Exchange(Fabric& fabric, std::uint64_t position) : fabric_(fabric), position_(position) {}
  ~Exchange();
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  /// Runs `task` until it first waits.
  void start(Task task);
  /// Resumes the task if what it waits for has happened, and returns whether it did.
  bool advance();
  [[nodiscard]] bool done() const { return task_.handle().done(); }

  [[nodiscard]] Fabric& fabric() const { return fabric_; }
  [[nodiscard]] Traffic& traffic() { return traffic_; }

  /// The shared ring and the library's allreduce need every rank to start its slices in order. A
  /// slice that may wait for something else first gives both up, on every rank.
  void give_up_turn() { in_turn_ = false; }
  [[nodiscard]] bool is_in_turn() const { return in_turn_; }

  /// Memory that lasts as long as the exchange.
  Bytes scratch(std::size_t bytes);
  /// `bytes` itself if it is `owned`, else a copy.
  ConstBytes sendable(ConstBytes bytes, bool owned);
  /// `bytes` itself if it is `owned`, else scratch that is copied there when the task ends.
  Bytes receivable(Bytes bytes, bool owned);

  /// Peers are positions in the group.
  void send(int peer, Phase phase, ConstBytes bytes);
  const Incoming& receive(int peer, Phase phase, Bytes room);
  void start_library_allreduce(Bytes values, DType dtype, ReduceOp op);
  /// Tells the host's other ranks to look at the shared ring.
  void wake_neighbours() const;

  template <class Condition>
  struct Until {
    Exchange* exchange;
    Condition condition;

    bool await_ready() { return condition(); }
    void await_suspend(std::coroutine_handle<> waiter) {
      exchange->waiter_ = waiter;
      exchange->condition_ = &condition;
      exchange->holds_ = [](void* erased) { return (*static_cast<Condition*>(erased))(); };
    }
    static void await_resume() {}
  };

  /// Await this to pause until `condition` holds.
  template <class Condition>
  Until<Condition> until(Condition condition) {
    return {this, condition};
  }
  /// Await this to pause until every send and receive so far has ended.
  auto transfers() {
    return until([this] { return pending_.transfers == 0; });
  }

 private:
  struct Receipt {
    Incoming incoming;
    bool over_link;
  };
  struct Staged {
    ConstBytes from;
    Bytes to;
  };

  [[nodiscard]] int tag(Phase phase) const;
  void resume(std::coroutine_handle<> coroutine);

  Fabric& fabric_;
  std::uint64_t position_;
  bool in_turn_ = true;
  Pending pending_;
  Traffic traffic_;
  std::vector<BufferPool::Buffer> buffers_;
  std::forward_list<Receipt> receipts_;  // a list, because the transport points into it
  std::vector<Staged> staged_;

  Task task_;
  std::coroutine_handle<> waiter_;
  void* condition_ = nullptr;
  bool (*holds_)(void*) = nullptr;
};

/// memmove, but also for empty spans and for a span that is in place already.
void copy_bytes(ConstBytes from, std::byte* to);

}  // namespace gradwire
